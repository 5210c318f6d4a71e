/* Continues some tokens with a saved language model, and prints each new one as it comes.
 *
 *   generate model.kiln '{"max_new_tokens": 20, "temperature": 0.7}' 464 1787 353
 */
#include <kiln/kiln.h>
#include <stdio.h>
#include <stdlib.h>

enum { kFirstToken = 3, kMostTokens = 1024 };

static int print_token(void* stream, int64_t row, int64_t token) {
  (void)row;
  return fprintf(stream, "%lld ", (long long)token) < 0 || fflush(stream) != 0;
}

int main(int argc, char** argv) {
  const int64_t length = argc - kFirstToken;
  if (length < 1 || length > kMostTokens) {
    fprintf(stderr, "usage: %s MODEL.kiln OPTIONS TOKEN...\n", argv[0]);
    return 2;
  }
  int64_t tokens[kMostTokens];
  for (int64_t i = 0; i < length; ++i) tokens[i] = strtoll(argv[kFirstToken + i], NULL, 10);
  const kiln_tensor prompt = {KILN_INT64, 1, &length, tokens};
  const kiln_generation_request request = {
      .input = &prompt, .options = argv[2], .callback = print_token, .context = stdout};

  kiln_program* program = NULL;
  kiln_results* results = NULL;
  const int failed = kiln_program_load(argv[1], 0, 0, &program) != KILN_OK ||
                     kiln_program_generate(program, &request, &results) != KILN_OK;
  fprintf(failed ? stderr : stdout, "%s\n", failed ? kiln_last_error() : "");
  kiln_results_free(results);
  kiln_program_free(program);
  return failed;
}
