/* Trains a classifier's checkpoint on one made-up batch, and saves the tuned model: train CHECKPOINT MODEL */
#include <kiln/kiln.h>
#include <stdio.h>
#include <stdlib.h>

enum { BATCH = 4, STEPS = 20, MAX_RANK = 16 };

static void check(kiln_status status) {
  if (status == KILN_OK) return;
  fprintf(stderr, "%s\n", kiln_last_error());
  exit(1);
}

int main(int count, char** words) {
  if (count != 3) return fputs("usage: train CHECKPOINT MODEL\n", stderr), 2;
  kiln_trainer* trainer;
  check(kiln_trainer_load(words[1], 0, 0, &trainer));

  const kiln_tensor_spec* wanted = kiln_trainer_method(trainer, 0)->inputs;
  int64_t shape[MAX_RANK] = {BATCH};
  size_t size = BATCH;
  for (int axis = 1; axis < wanted->rank; ++axis) size *= shape[axis] = wanted->min_shape[axis];
  float* samples = malloc(size * sizeof(float));
  if (samples == NULL) return 1;
  for (size_t i = 0; i < size; ++i) samples[i] = (float)(i * i % 17) / 8 - 1;
  int64_t labels[BATCH] = {0, 1, 1, 0};
  const kiln_tensor inputs[] = {{KILN_FLOAT32, wanted->rank, shape, samples}, {KILN_INT64, 1, shape, labels}};

  float losses[STEPS];
  for (int step = 0; step < STEPS; ++step) {
    kiln_results* results;
    check(kiln_trainer_step(trainer, inputs, 2, &results));
    losses[step] = *(const float*)kiln_results_at(results, 0)->data;
    kiln_results_free(results);
  }
  printf("The loss %s from %.3f to %.3f.\n", losses[STEPS - 1] < losses[0] ? "fell" : "rose", losses[0],
         losses[STEPS - 1]);

  kiln_program* program;
  check(kiln_trainer_to_program(trainer, &program));
  check(kiln_program_save(program, words[2]));
  kiln_program_free(program);
  kiln_trainer_free(trainer);
  free(samples);
  return 0;
}
