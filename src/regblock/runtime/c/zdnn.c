// IBM's zDNN, found at run time. This is linked into each library that has accelerated regions.
//
// The library reports errors by printing them, and may die of a function that is not installed, so everything is asked
// first and nothing is tried. runtime/nnpa.py defines OPERATORS and FAINTEST.
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#include "kernel.h"

typedef struct {
  uint32_t layout, format, type, extents[4];
} Descriptor;

typedef struct {
  Descriptor *original, *transformed;
  uint64_t size;
  void *buffer;
  _Bool is_transformed;
  uint8_t rest[31];
} Ztensor;

typedef struct {
  Ztensor z;
  Descriptor original, transformed;
  int64_t kind, capacity, count;  // `count` is of the original's elements
} Tensor;

typedef struct {
  RegblockTensors base;
  int64_t count;
  Tensor tensors[];
} Table;

enum { FEATURES, KERNEL, INT8_WEIGHTS, LSTM_WEIGHTS, LSTM_BIASES, GRU_WEIGHTS, GRU_BIASES };
enum { LAYOUT_2DS = 2, LAYOUT_3DS = 4, LAYOUT_NHWC = 8, LAYOUT_HWCK = 11, TYPE_INT8 = 251, TYPE_FP32 = 255 };
enum { DECLINED = -1, RANGE_VIOLATION = 0x20001, ALLOCATION_FAILURE = 0x100001, CONVERT_FAILURE = 0x100003, BAD_STATE };

#define FUNCTIONS(X)                                                                                                   \
  X(uint32_t, get_library_version, void) X(uint32_t, get_max_runnable_version, void) X(_Bool, is_nnpa_installed, void) \
  X(_Bool, is_nnpa_function_installed, int, ...) X(_Bool, is_nnpa_parmblk_fmt_installed, int, ...)                     \
  X(_Bool, is_nnpa_datatype_installed, uint16_t) X(_Bool, is_nnpa_layout_fmt_installed, uint32_t)                      \
  X(_Bool, is_nnpa_conversion_installed, int, uint16_t) X(uint32_t, get_nnpa_max_dim_idx_size, void)                   \
  X(uint64_t, get_nnpa_max_tensor_size, void) X(void, init_pre_transformed_desc, int, int, Descriptor *, ...)          \
  X(int, generate_transformed_desc, Descriptor *, Descriptor *)                                                        \
  X(int, generate_transformed_desc_concatenated, Descriptor *, uint32_t, Descriptor *)                                 \
  X(uint64_t, getsize_ztensor, Descriptor *) X(void, init_ztensor, Descriptor *, Descriptor *, Ztensor *)              \
  X(int, allochelper_ztensor, Ztensor *) X(int, free_ztensor_buffer, Ztensor *)                                        \
  X(int, transform_ztensor, Ztensor *, ...) X(int, transform_origtensor, Ztensor *, void *)
#define FUNCTIONS_SINCE_1_1(X)                                                                                         \
  X(uint32_t, get_max_for_dim, uint8_t) X(int, getrange_ztensor, Ztensor *, float *, float *)                          \
  X(int, generate_quantized_transformed_desc, Descriptor *, int, Descriptor *)                                         \
  X(void, init_quantized_ztensor, Descriptor *, Descriptor *, float, float, Ztensor *)                                 \
  X(int, transform_quantized_ztensor, Ztensor *, _Bool, int8_t, int8_t, const void *)
#define DECLARE(result, name, ...) static result (*name)(__VA_ARGS__);
#define FIND(result, name, ...) &&(name = dlsym(library, "zdnn_" #name))
FUNCTIONS(DECLARE) FUNCTIONS_SINCE_1_1(DECLARE)

// The ABI passes integers and floats apart, and a callee ignores what it doesn't take, so one type serves them all.
static struct {
  const char *symbol;
  uint32_t block_format, type, layout, codes[3];
  int (*function)(int64_t, int64_t, int64_t, int64_t, int64_t, int64_t, int64_t, int64_t, int64_t, int64_t, int64_t,
                  float, float, float);
} operators[] = {OPERATORS};

// runtime/nnpa.py has the same fields. Each is 0 until it is known.
static struct {
  int64_t has_library, version, is_installed, runnable_version, operators, types, layouts, limits[4], largest_bytes;
} facts;

__attribute__((constructor)) static void find_library(void) {
  void *library = dlopen("libzdnn.so.0", RTLD_NOW);  // which initialises itself
  facts.has_library = library != 0;
  if (!(library FUNCTIONS(FIND)) || (facts.version = get_library_version()) >> 16 != 1) return;
  if (!(facts.is_installed = is_nnpa_installed())) return;
  _Bool is_recent = 1 FUNCTIONS_SINCE_1_1(FIND);
  facts.runnable_version = get_max_runnable_version(), facts.largest_bytes = get_nnpa_max_tensor_size();
  for (int axis = 0; axis < 4; ++axis) facts.limits[axis] = is_recent ? get_max_for_dim(4 - axis) : get_nnpa_max_dim_idx_size();
  for (int bit = 0; bit < 16; ++bit) facts.types |= (int64_t)is_nnpa_datatype_installed(1u << bit) << bit;
  for (int bit = 0; bit < 32; ++bit) facts.layouts |= (int64_t)is_nnpa_layout_fmt_installed(1u << bit) << bit;
  if (!(facts.types >> 15 && facts.layouts >> 31 && is_nnpa_conversion_installed(0, 1 << 13))) return;  // from float32
  for (int index = 0; index < sizeof operators / sizeof *operators; ++index) {
    __auto_type each = &operators[index];
    if ((each->function = dlsym(library, each->symbol)) && (is_recent || !each->block_format) &&
        facts.types & each->type && facts.layouts & each->layout && is_nnpa_parmblk_fmt_installed(1, each->block_format) &&
        is_nnpa_function_installed(3, each->codes[0], each->codes[1], each->codes[2]))
      facts.operators |= 1L << index;
  }
}

// Why NNPA can't be used, or nothing.
REGBLOCK_EXPORT const char *regblock_zdnn_problem(void) {
  return !facts.has_library         ? "IBM's library libzdnn.so.0 can't be loaded"
         : facts.version >> 16 != 1 ? "libzdnn.so.0 is not a release 1 of zDNN"
         : !facts.is_installed      ? "zDNN reports that the NNPA facility is not installed"
         : !facts.operators         ? "zDNN reports no usable NNPA function"
                                    : "";
}

// An entry point that returns `facts`, and the problem.
REGBLOCK_EXPORT const struct {
  RegblockSignature counts;
  RegblockPort ports[2];
} regblock_zdnn_facts_signature = {{.outputs = 2, .extents = 2}, {{.item_size = 8, .rank = 1}, {.item_size = 1, .rank = 1}}};

static void give(RegblockRequest *request, int64_t index, const void *data, int64_t count, int64_t size) {
  regblock_allocate_output(request, index, count, size), regblock_set_extent(request, index, count);
  if (!regblock_has_failed(request)) memcpy(regblock_output(request, index), data, count * size);
}

REGBLOCK_EXPORT void regblock_zdnn_facts(RegblockRequest *request) {
  give(request, 0, &facts, sizeof facts / 8, 8), give(request, 1, regblock_zdnn_problem(), strlen(regblock_zdnn_problem()), 1);
}

_Bool regblock_zdnn_is_well(RegblockRequest *request) { return !request->accelerator.status; }

// Warnings count as failures. `call` is evaluated only while the region is well.
#define SUCCEEDS(call) (regblock_zdnn_is_well(request) && !(request->accelerator.status = (call)))

static void release_table(RegblockTensors *base) {
  Table *table = (Table *)base;
  for (Tensor *tensor = table->tensors; tensor < table->tensors + table->count; ++tensor)
    if (tensor->capacity) free_ztensor_buffer(&tensor->z);
  free(table);
}

static int reserve(RegblockTensors **place, int64_t count) {
  if (*place && ((Table *)*place)->count >= count) return 0;
  if (*place) release_table(*place);
  Table *table = calloc(1, sizeof(Table) + count * sizeof(Tensor));
  if (table) table->base.release = release_table, table->count = count;
  return (*place = (RegblockTensors *)table) ? 0 : ALLOCATION_FAILURE;
}

void regblock_zdnn_begin(RegblockRequest *request, int64_t needed, int64_t tensors, int64_t is_wanted) {
  RegblockAccelerator *accelerator = &request->accelerator;
  accelerator->status = is_wanted && facts.operators && !(needed & ~facts.operators) ? 0 : DECLINED;
  SUCCEEDS(accelerator->loading ? reserve(&accelerator->weights, accelerator->loading) : reserve(&accelerator->temporaries, tensors));
}

void regblock_zdnn_end(RegblockRequest *request) {
  RegblockCounters *counters = &request->accelerator.counters;
  int64_t status = request->accelerator.status;
  ++*(status == DECLINED ? &counters->declined : status ? &counters->fallbacks : &counters->regions);
  counters->range_fallbacks += status == RANGE_VIOLATION || status == CONVERT_FAILURE;
  if (status > 0) counters->status = status;
}

// For a recurrent layer's weights, the extents are those of one gate.
static int describe(Tensor *tensor, int64_t kind, const int64_t *extents) {
  for (int axis = 0; axis < 4; ++axis)
    if (extents[axis] < 1 || extents[axis] > facts.limits[axis]) return DECLINED;
  uint32_t d4 = extents[0], d3 = extents[1], d2 = extents[2], d1 = extents[3];
  _Bool is_gru = kind >= GRU_WEIGHTS, is_bias = kind == LSTM_BIASES || kind == GRU_BIASES;
  Descriptor *original = &tensor->original, *transformed = &tensor->transformed;
  if (is_bias) init_pre_transformed_desc(LAYOUT_2DS, TYPE_FP32, original, d4, d1);
  else if (kind >= LSTM_WEIGHTS) init_pre_transformed_desc(LAYOUT_3DS, TYPE_FP32, original, d4, d2, d1);
  else init_pre_transformed_desc(kind == KERNEL ? LAYOUT_HWCK : LAYOUT_NHWC, kind == INT8_WEIGHTS ? TYPE_INT8 : TYPE_FP32,
                                 original, d4, d3, d2, d1);
  int status = kind >= LSTM_WEIGHTS ? generate_transformed_desc_concatenated(original, is_gru << 24 | is_bias << 9, transformed)
               : kind == INT8_WEIGHTS ? generate_quantized_transformed_desc(original, 2, transformed)
                                      : generate_transformed_desc(original, transformed);
  if (status) return status;
  // The product is checked first, because the library's own size could wrap round.
  if ((double)d4 * d3 * d2 * d1 > facts.largest_bytes || transformed->extents[3] > facts.limits[3]) return DECLINED;
  tensor->kind = kind, tensor->count = (int64_t)d4 * d3 * d2 * d1;
  return getsize_ztensor(transformed) > facts.largest_bytes ? DECLINED : 0;
}

void regblock_zdnn_require(RegblockRequest *request, int64_t kind, int64_t d4, int64_t d3, int64_t d2, int64_t d1) {
  SUCCEEDS(describe(&(Tensor){0}, kind, (int64_t[]){d4, d3, d2, d1}));
}

static Tensor *numbered(RegblockRequest *request, int64_t number) {
  Table *table = (Table *)(number < 0 ? request->accelerator.weights : request->accelerator.temporaries);
  return SUCCEEDS(table ? 0 : ALLOCATION_FAILURE) ? &table->tensors[number < 0 ? ~number : number] : 0;
}

// A weight that could not be transformed fails each region that reads it.
int64_t regblock_zdnn_tensor(RegblockRequest *request, int64_t number) {
  Tensor *tensor = numbered(request, number);
  return SUCCEEDS(number >= 0 || tensor->z.is_transformed ? 0 : BAD_STATE) ? (int64_t)tensor : 0;
}

int64_t regblock_zdnn_shape(RegblockRequest *request, int64_t number, int64_t kind, int64_t d4, int64_t d3, int64_t d2, int64_t d1) {
  Tensor *tensor = numbered(request, number);
  if (!SUCCEEDS(describe(tensor, kind, (int64_t[]){d4, d3, d2, d1}))) return 0;
  init_ztensor(&tensor->original, &tensor->transformed, &tensor->z);
  int64_t size = getsize_ztensor(&tensor->transformed);
  if (size > tensor->capacity) {
    if (tensor->capacity) free_ztensor_buffer(&tensor->z);
    tensor->capacity = SUCCEEDS(allochelper_ztensor(&tensor->z)) ? size : 0;
  }
  tensor->z.size = size;
  return (int64_t)tensor;
}

// zDNN flushes small numbers to zero without a word. This usually ends at the first element.
static float first_clear_magnitude(const float *data, int64_t count) {
  float peak = 0;
  for (int64_t index = 0; index < count && peak < FAINTEST; ++index)
    if (__builtin_fabsf(data[index]) > peak) peak = __builtin_fabsf(data[index]);
  return peak;
}

void regblock_zdnn_convert(RegblockRequest *request, int64_t address, const void *data) {
  if (!regblock_zdnn_is_well(request)) return;
  Tensor *tensor = (Tensor *)address;
  const float *gate = data;
  int64_t count = tensor->count, gates = tensor->kind >= GRU_WEIGHTS ? 3 : tensor->kind >= LSTM_WEIGHTS ? 4 : 1;
  if (tensor->kind == INT8_WEIGHTS) {
    SUCCEEDS(transform_quantized_ztensor(&tensor->z, 0, -128, 127, data));
  } else {
    float peak = request->accelerator.loading ? 0 : first_clear_magnitude(gate, gates * count);
    SUCCEEDS(peak && peak < FAINTEST ? RANGE_VIOLATION : transform_ztensor(&tensor->z, gate, gate + count, gate + 2 * count, gate + 3 * count));
  }
  tensor->z.is_transformed &= regblock_zdnn_is_well(request);
  ++request->accelerator.counters.input_conversions, request->accelerator.counters.input_bytes += tensor->z.size;
}

// A result of nothing but zeros may be an underflow too.
void regblock_zdnn_restore(RegblockRequest *request, int64_t address, float *data) {
  Tensor *tensor = (Tensor *)address;
  if (!regblock_zdnn_is_well(request)) return;
  ++request->accelerator.counters.output_conversions, request->accelerator.counters.output_bytes += tensor->z.size;
  if (SUCCEEDS(transform_origtensor(&tensor->z, data)))
    SUCCEEDS(first_clear_magnitude(data, tensor->count) < FAINTEST ? RANGE_VIOLATION : 0);
}

float regblock_zdnn_peak(RegblockRequest *request, int64_t tensor) {
  float lowest, highest;
  return SUCCEEDS(getrange_ztensor((Ztensor *)tensor, &lowest, &highest)) ? (-lowest > highest ? -lowest : highest) : 0;
}

void regblock_zdnn_scale(RegblockRequest *request, int64_t tensor, float scale) {
  if (!regblock_zdnn_is_well(request)) return;
  Ztensor *z = (Ztensor *)tensor;
  _Bool is_transformed = z->is_transformed;
  init_quantized_ztensor(z->original, z->transformed, scale, 0, z);
  z->is_transformed = is_transformed;
}

void regblock_zdnn_call(RegblockRequest *request, int64_t index, int64_t multiply_adds, const int64_t *w, const float *reals) {
  if (SUCCEEDS(operators[index].function(w[0], w[1], w[2], w[3], w[4], w[5], w[6], w[7], w[8], w[9], w[10], reals[0], reals[1], reals[2])))
    ++request->accelerator.counters.operations, request->accelerator.counters.multiply_adds += multiply_adds;
}
