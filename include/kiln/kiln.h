/* Kiln's C API: load, inspect, run, generate, train and save. No exception crosses it.
 * Any number of threads may use one program or trainer. Each `free` function takes null. */
#ifndef KILN_KILN_H
#define KILN_KILN_H

#include <stddef.h>
#include <stdint.h>

#if defined(__GNUC__)
#define KILN_EXPORT __attribute__((visibility("default")))
#else
#define KILN_EXPORT
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* NOLINTBEGIN(modernize-use-using) */

/* A call that fails changes no state, and sets what it would have given to null. */
typedef enum kiln_status { KILN_OK, KILN_INPUT_ERROR, KILN_FILE_ERROR, KILN_UNSUPPORTED, KILN_OTHER_ERROR } kiln_status;

/* Why this thread's last failing call failed. It is valid until the next one. */
KILN_EXPORT const char* kiln_last_error(void);

enum {
  KILN_BOOL,
  KILN_UINT8,
  KILN_INT8,
  KILN_INT16,
  KILN_INT32,
  KILN_INT64,
  KILN_FLOAT16,
  KILN_BFLOAT16,
  KILN_FLOAT32,
  KILN_FLOAT64
};

/* Dense and row-major. An input is read where it lies, and changed there if the model changes it. */
typedef struct kiln_tensor {
  int32_t dtype;
  int32_t rank;
  const int64_t* shape;
  void* data;
} kiln_tensor;

/* A fixed size has equal bounds. A size with no upper bound has INT64_MAX. */
typedef struct kiln_tensor_spec {
  const char* name;
  int32_t dtype;
  int32_t rank;
  const int64_t* min_shape;
  const int64_t* max_shape;
} kiln_tensor_spec;

typedef struct kiln_method {
  const char* name;
  size_t input_count;
  const kiln_tensor_spec* inputs;
  size_t output_count;
  const kiln_tensor_spec* outputs;
} kiln_method;

enum {
  /* Keeps a NaN or an infinity from spreading to neighbouring results. */
  KILN_NO_WINOGRAD = 1,
  /* Keeps no packed copy of the weights. */
  KILN_LOW_MEMORY = 2
};

/* All but `input` may be null. kiln/generate.h says what each means. */
typedef struct kiln_generation_request {
  const kiln_tensor* input;
  const kiln_tensor* attention_mask;
  const kiln_tensor* decoder_input_ids;
  /* A JSON object, such as {"max_new_tokens": 50}. */
  const char* options;
  /* Is given each new token. Returning anything but zero ends that row. */
  int (*callback)(void* context, int64_t row, int64_t token);
  void* context;
} kiln_generation_request;

typedef struct kiln_program kiln_program;
typedef struct kiln_trainer kiln_trainer;
/* One call's results. They stay valid until freed, even after the program is. */
typedef struct kiln_results kiln_results;

/* NOLINTEND(modernize-use-using) */

KILN_EXPORT size_t kiln_results_count(const kiln_results* results);
/* Null past the end, as for the other lists. */
KILN_EXPORT const kiln_tensor* kiln_results_at(const kiln_results* results, size_t index);
KILN_EXPORT void kiln_results_free(kiln_results* results);

/* Zero threads means KILN_THREADS, or else the cores that the process may use. */
KILN_EXPORT kiln_status kiln_program_load(const char* path, int threads, unsigned flags, kiln_program** program);
KILN_EXPORT kiln_status kiln_program_save(const kiln_program* program, const char* path);
/* A null method means "forward". */
KILN_EXPORT kiln_status kiln_program_run(const kiln_program* program, const char* method, const kiln_tensor* inputs,
                                         size_t input_count, kiln_results** results);
/* Continues each row with a language model. The results are the int64 sequences as [batch, length], how many new tokens
 * each row has, and float64 [segments, 4] with the row, start, end and count of tokens of each segment of speech.
 * A failure may change what the KV cache holds, which no later generation depends on. */
KILN_EXPORT kiln_status kiln_program_generate(const kiln_program* program, const kiln_generation_request* request,
                                              kiln_results** results);
/* With its own copy of the present state, over the same weights. */
KILN_EXPORT kiln_status kiln_program_clone(const kiln_program* program, kiln_program** clone);
KILN_EXPORT kiln_status kiln_program_reset_state(const kiln_program* program);
/* Descriptions last as long as their program or trainer. */
KILN_EXPORT const kiln_method* kiln_program_method(const kiln_program* program, size_t index);
/* Null if there is no such key. */
KILN_EXPORT const char* kiln_program_metadata(const kiln_program* program, const char* key);
KILN_EXPORT void kiln_program_free(kiln_program* program);

KILN_EXPORT kiln_status kiln_trainer_load(const char* path, int threads, unsigned flags, kiln_trainer** trainer);
KILN_EXPORT kiln_status kiln_trainer_save(const kiln_trainer* trainer, const char* path);
/* Forward, backward and update. The first result is the loss. */
KILN_EXPORT kiln_status kiln_trainer_step(const kiln_trainer* trainer, const kiln_tensor* inputs, size_t input_count,
                                          kiln_results** results);
KILN_EXPORT kiln_status kiln_trainer_evaluate(const kiln_trainer* trainer, const kiln_tensor* inputs,
                                              size_t input_count, kiln_results** results);
KILN_EXPORT kiln_status kiln_trainer_set_learning_rate(const kiln_trainer* trainer, double rate);
/* The model with its present weights, optimised for inference. */
KILN_EXPORT kiln_status kiln_trainer_to_program(const kiln_trainer* trainer, kiln_program** program);
KILN_EXPORT const kiln_method* kiln_trainer_method(const kiln_trainer* trainer, size_t index);
KILN_EXPORT void kiln_trainer_free(kiln_trainer* trainer);

#ifdef __cplusplus
}
#endif

#endif
