// Runs any built model once through its C interface, with every input filled with ones.
//
//   regblock build model.onnx -o built
//   cc examples/c/run_once.c -Ibuilt -Lbuilt -lmodel -Wl,-rpath,"$PWD/built" -o run_once
//   ./run_once built 1x12 1x12 1x12        (one shape for each input; "-" for a scalar)
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "regblock.h"

static void fail(const char *message) {
  fprintf(stderr, "error: %s\n", message);
  exit(2);
}

static RegblockTensor ones(const RegblockArgument *argument, char *shape) {
  RegblockTensor tensor = {0};
  int64_t count = 1;
  for (int64_t axis = 0; axis < argument->rank; ++axis, shape += *shape == 'x') {
    if (*shape < '0' || *shape > '9') fail("a shape has too few axes");
    if (__builtin_mul_overflow(count, tensor.shape[axis] = strtol(shape, &shape, 10), &count))
      fail("a shape is too large");
  }
  if (!(tensor.data = calloc(count + 1, argument->item_size))) fail("out of memory");
  for (int64_t index = 0; index < count; ++index) {
    if (!strcmp(argument->type, "float32")) ((float *)tensor.data)[index] = 1;
    else if (!strcmp(argument->type, "int64")) ((int64_t *)tensor.data)[index] = 1;
    else fail("this example fills only float32 and int64 inputs");
  }
  return tensor;
}

static int count_of(const RegblockArgument *arguments) {
  int count = 0;
  while (arguments[count].name) ++count;
  return count;
}

int main(int count, char **words) {
  const RegblockArgument *taken = regblock_model_inputs(), *made = regblock_model_outputs();
  if (count != 2 + count_of(taken)) fail("usage: run_once FOLDER SHAPE...");
  RegblockError error;
  RegblockModel *model = regblock_model_open(words[1], NULL, 0, &error);
  if (!model) fail(error.message);

  RegblockTensor inputs[count], outputs[count_of(made)];
  for (int index = 0; taken[index].name; ++index) inputs[index] = ones(&taken[index], words[2 + index]);
  if (regblock_model_run(model, inputs, outputs, &error)) fail(error.message);

  printf("target %s\n", regblock_model_target(model));
  for (int index = 0; made[index].name; ++index) {
    int64_t elements = 1;
    for (int64_t axis = 0; axis < made[index].rank; ++axis) elements *= outputs[index].shape[axis];
    printf("%s: %ld of %s", made[index].name, (long)elements, made[index].type);
    for (int place = 0; place < elements && place < 4 && !strcmp(made[index].type, "float32"); ++place)
      printf(" %.6g", ((float *)outputs[index].data)[place]);
    printf("\n");
    regblock_model_free(outputs[index].data);
  }
  for (int index = 0; taken[index].name; ++index) free(inputs[index].data);
  regblock_model_close(model);
}
