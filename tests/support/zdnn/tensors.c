// The stand-in's queries, descriptors, buffers and conversions.
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "stand_in.h"

enum { ABSENT, PARTITION, TELUM, TELUM2 } static machine;
enum { PAGE = 4096, NINF = 0x7FFF, STAMP = 0x5A444E4E };
static long calls, faulty_call, faulty_status, log_file = -1;
static _Bool is_busy;
static void *borrowed[16];
static int borrowed_count;

static long number_in(const char **text) {
  long number = 0;
  for (; **text >= '0'; ++*text) number = 10 * number + **text - '0';
  *text += **text == ' ';
  return number;
}

__attribute__((constructor)) API void zdnn_init(void) {
  const char *name = getenv("ZDNN_STAND_IN") ?: "telum", *fault = getenv("ZDNN_STAND_IN_FAULT") ?: "", *log;
  machine = !strcmp(name, "telum") ? TELUM : !strcmp(name, "telum2") ? TELUM2 : !strcmp(name, "partition") ? PARTITION : ABSENT;
  faulty_call = number_in(&fault), faulty_status = number_in(&fault);
  if ((log = getenv("ZDNN_STAND_IN_LOG"))) log_file = syscall(SYS_openat, AT_FDCWD, log, O_WRONLY | O_CREAT | O_APPEND, 0600);
}

void refuse(const char *function, const char *condition) {
  char text[400];
  write(STDERR_FILENO, text, snprintf(text, sizeof text, "zDNN stand-in: %s needs %s\n", function, condition));
  syscall(SYS_exit_group, 70);
}

static _Bool has_function(int code) {
  const char *first = "\x10\x11\x12\x13\x14\x15\x20\x21\x31\x32\x33\x34\x40\x50\x51\x60\x61\x70\x71\x72";
  const char *lists[] = {"", "\x10\x12\x31\x40\x71\x72", first, first}, *second = "\x22\x23\x35\x41\x42\x43\x73\xf0\xf1";
  for (const char *each = lists[machine]; *each; ++each)
    if ((uint8_t)*each == code) return 1;
  for (const char *each = second; *each && machine == TELUM2; ++each)
    if ((uint8_t)*each == code) return 1;
  return 0;
}

static _Bool has_format(int format) { return machine != ABSENT && format <= (machine == TELUM2); }
void require_function(int code, int format) { REQUIRE(has_function(code) && has_format(format)); }

#define ALL_OF(test)                                               \
  va_list list;                                                    \
  va_start(list, count);                                           \
  _Bool all = 1;                                                   \
  while (count--) all &= test(va_arg(list, int));                  \
  return va_end(list), all

static uint32_t limit(int dimension) {
  return machine == PARTITION ? 96 : machine == TELUM2 && dimension < 3 ? 1 << (22 - dimension) : machine ? 1 << 15 : 0;
}

API _Bool zdnn_is_nnpa_installed(void) { return machine != ABSENT; }
API _Bool zdnn_is_nnpa_function_installed(int count, ...) { ALL_OF(has_function); }
API _Bool zdnn_is_nnpa_parmblk_fmt_installed(int count, ...) { ALL_OF(has_format); }
API _Bool zdnn_is_nnpa_datatype_installed(uint16_t mask) { return machine && !(mask & ~(machine == TELUM2 ? 0x82A0 : 0x8000)); }
API _Bool zdnn_is_nnpa_conversion_installed(int type, uint16_t mask) { return machine && !type && !(mask & ~0x6000); }
API uint32_t zdnn_get_nnpa_max_dim_idx_size(void) { return limit(4); }
API uint64_t zdnn_get_nnpa_max_tensor_size(void) { return machine == PARTITION ? 48 * PAGE : machine ? 1L << 32 : 0; }

API _Bool zdnn_is_nnpa_layout_fmt_installed(uint32_t mask) {
  return !(mask & ~(uint32_t[]){0, 0x80000000, 0xC0000000, 0xE0000001}[machine]);
}

#ifdef OLD
API uint32_t zdnn_get_library_version(void) { return 0x010001; }
API uint32_t zdnn_get_max_runnable_version(void) { return machine >= TELUM ? 0x0100FF : 0; }
#else
API uint32_t zdnn_get_library_version(void) { return 0x010102; }
API uint32_t zdnn_get_max_runnable_version(void) { return (uint32_t[]){0, 0, 0x0100FF, 0x0101FF}[machine]; }
API uint32_t zdnn_get_max_for_dim(uint8_t dimension) { return REQUIRE(dimension >= 1 && dimension <= 4), limit(dimension); }
#endif

static long pages(long count, long each) { return (count + each - 1) / each; }

API void zdnn_init_pre_transformed_desc(int layout, int type, Descriptor *original, ...) {
  REQUIRE(layout == LAYOUT_2DS || layout == LAYOUT_3DS || layout == NHWC || layout == HWCK);
  va_list list;
  va_start(list, original);
  *original = (Descriptor){layout, -1, type, -1, -1, -1, -1};
  for (int axis = layout == LAYOUT_2DS ? 2 : layout == LAYOUT_3DS; axis < 4; ++axis) (&original->d4)[axis] = va_arg(list, uint32_t);
  va_end(list);
}

API int zdnn_generate_transformed_desc(const Descriptor *original, Descriptor *transformed) {
  REQUIRE(original->type == FP32 && (original->layout == NHWC || original->layout == HWCK));
  *transformed = *original;
  transformed->format = original->layout == HWCK ? KERNEL_FORMAT : FEATURE_FORMAT, transformed->type = DLFLOAT16;
  return 0;
}

API int zdnn_generate_transformed_desc_concatenated(const Descriptor *original, uint32_t usage, Descriptor *transformed) {
  _Bool is_gru = usage >> 24, is_bias = usage & 0x200;
  REQUIRE(!(usage & ~0x1000300) && original->type == FP32 && original->layout == (is_bias ? LAYOUT_2DS : LAYOUT_3DS));
  *transformed = (Descriptor){is_gru ? ZRH : FICO, FEATURE_FORMAT, DLFLOAT16, is_bias ? original->d2 : original->d3, 1,
                              is_bias ? 1 : original->d2, (4 - is_gru) * 64 * pages(original->d1, 64)};
  return 0;
}

API uint64_t zdnn_getsize_ztensor(const Descriptor *shape) {
  return (uint64_t)shape->d4 * shape->d3 * pages(shape->d2, shape->format == WEIGHTS_FORMAT ? 64 : 32) * pages(shape->d1, 64) * PAGE;
}

API void zdnn_init_ztensor(Descriptor *original, Descriptor *transformed, Ztensor *tensor) {
  *tensor = (Ztensor){original, transformed, tensor->size, tensor->buffer};
}

static void require_limits(const Descriptor *shape) {
  for (int axis = 0; axis < 4; ++axis) REQUIRE((&shape->d4)[axis] >= 1 && (&shape->d4)[axis] <= limit(4 - axis));
  REQUIRE(zdnn_getsize_ztensor(shape) <= zdnn_get_nnpa_max_tensor_size());
}

// Counts and logs a call, and gives the status that it must fail with, if any.
static int note(const char *name) {
  char text[64];
  if (log_file >= 0) write(log_file, text, snprintf(text, sizeof text, "%s\n", name));
  return __atomic_add_fetch(&calls, 1, __ATOMIC_RELAXED) == faulty_call ? faulty_status : 0;
}

// The two words before a buffer show that it came from here, and its size.
static uint64_t *stamp_of(const Ztensor *tensor) {
  uint64_t *stamp = (uint64_t *)tensor->buffer - 2;
  REQUIRE(tensor->buffer && (uintptr_t)tensor->buffer % PAGE == 0 && stamp[0] == STAMP);
  return stamp;
}

API int zdnn_allochelper_ztensor(Ztensor *tensor) {
  require_limits(tensor->transformed);
  int fault = note("allocate");
  if (fault) return tensor->buffer = 0, fault;
  char *start;
  tensor->size = zdnn_getsize_ztensor(tensor->transformed);
  REQUIRE(!posix_memalign((void **)&start, PAGE, PAGE + tensor->size));
  memcpy((tensor->buffer = memset(start + PAGE, 0xFF, tensor->size)) - 16, (uint64_t[]){STAMP, tensor->size}, 16);
  return 0;
}

API int zdnn_free_ztensor_buffer(const Ztensor *tensor) { return *stamp_of(tensor) = 0, free(tensor->buffer - PAGE), 0; }

// Nearest, with ties away from zero.
static uint16_t encoded(float value) {
  uint32_t bits = __builtin_bit_cast(uint32_t, value);
  long magnitude = (long)(((bits & 0x7FFFFFFF) + 0x2000) >> 14) - ((127 - 31) << 9);
  return (bits >> 16 & 0x8000) | (magnitude < 0 ? 0 : magnitude > NINF ? NINF : magnitude);
}

static float decoded(uint32_t bits) {
  uint32_t magnitude = bits & NINF, wide = magnitude == NINF ? 0x7FC00000 : magnitude ? (magnitude + ((127 - 31) << 9)) << 14 : 0;
  return __builtin_bit_cast(float, (bits & 0x8000) << 16 | wide);
}

float rounded(float value) { return decoded(encoded(value)); }

// The byte at which element `flat` lies.
static long place(const Descriptor *shape, long flat) {
  long i1 = flat % shape->d1, row = flat / shape->d1, i2 = row % shape->d2, i3 = row / shape->d2 % shape->d3;
  long i4 = row / shape->d2 / shape->d3, is_paired = shape->format == WEIGHTS_FORMAT;
  long group = shape->format == KERNEL_FORMAT ? i1 / 64 * shape->d4 + i4 : i4 * pages(shape->d1, 64) + i1 / 64;
  return (group * shape->d3 + i3) * pages(shape->d2, 32 << is_paired) * PAGE + (i2 >> is_paired) * 128 + i1 % 64 * 2 + (i2 & is_paired);
}

// A thread has the machine to itself from its first tensor to the end of its call.
Dense room_for(const Ztensor *tensor) {
  static long owner;
  const Descriptor *shape = tensor->transformed;
  long thread = syscall(SYS_gettid), count = (long)shape->d4 * shape->d3 * shape->d2 * shape->d1;
  if (!is_busy || owner != thread || !borrowed_count)
    while (__atomic_test_and_set(&is_busy, __ATOMIC_ACQUIRE)) {}
  owner = thread;
  require_limits(shape);
  REQUIRE(tensor->size >= zdnn_getsize_ztensor(shape) && stamp_of(tensor)[1] >= tensor->size);
  return (Dense){shape->d4, shape->d3, shape->d2, shape->d1, count, borrowed[borrowed_count++] = calloc(count, sizeof(float))};
}

Dense values_of(const Ztensor *tensor, int format) {
  REQUIRE(tensor->is_transformed && tensor->transformed->format == format);
  Dense values = room_for(tensor);
  for (long flat = 0; flat < values.count; ++flat) {
    void *cell = tensor->buffer + place(tensor->transformed, flat);
    values.at[flat] = format == WEIGHTS_FORMAT ? *(int8_t *)cell : decoded(*(uint16_t *)cell);
  }
  return values;
}

int store(Ztensor *output, Dense values) {
  int status = 0;
  memset(output->buffer, 0xFF, output->size);
  for (long flat = 0; flat < values.count; ++flat) {
    void *cell = output->buffer + place(output->transformed, flat);
    if (output->transformed->format == WEIGHTS_FORMAT) *(int8_t *)cell = values.at[flat];
    else if (((*(uint16_t *)cell = encoded(values.at[flat])) & NINF) == NINF) status = RANGE_VIOLATION;
  }
  output->is_transformed = 1;
  return status;
}

static int end_call(int status) {
  while (borrowed_count) free(borrowed[--borrowed_count]);
  __atomic_clear(&is_busy, __ATOMIC_RELEASE);
  if (status == RANGE_VIOLATION) write(STDOUT_FILENO, "WARN: range violation\n", 22);  // where the library prints it
  return status;
}

int finish(const char *name, Ztensor *output, Dense values) {
  int fault = note(name);
  for (long flat = 0; fault && flat < values.count; ++flat) values.at[flat] = 77;
  int status = store(output, values);
  return end_call(fault ?: status);
}

// Telum converts on the CPU, which reports bad values with another status.
static int as_conversion(int status) { return status == RANGE_VIOLATION && machine != TELUM2 ? CONVERT_FAILURE : status; }

API int zdnn_transform_ztensor(Ztensor *tensor, ...) {
  REQUIRE(!tensor->is_transformed && tensor->transformed->type == DLFLOAT16);
  Dense values = room_for(tensor);
  long gates = tensor->transformed->layout == FICO ? 4 : tensor->transformed->layout == ZRH ? 3 : 1, width = tensor->original->d1;
  if (machine == TELUM2) memset(values.at, 0xFF, values.count * sizeof *values.at);  // between the gates too
  va_list list;
  va_start(list, tensor);
  for (long gate = 0; gate < gates; ++gate) {
    const float *data = va_arg(list, const float *);
    for (long row = 0; row < values.count / values.d1; ++row)
      memcpy(values.at + row * values.d1 + gate * values.d1 / gates, data + row * width, width * sizeof *data);
  }
  va_end(list);
  return as_conversion(finish("convert", tensor, values));
}

API int zdnn_transform_origtensor(const Ztensor *tensor, float *data) {
  REQUIRE(tensor->transformed->layout == NHWC);
  Dense values = values_of(tensor, FEATURE_FORMAT);
  int fault = note("restore"), status = 0;
  for (long flat = 0; flat < values.count; ++flat)
    if (__builtin_isnan(data[flat] = fault ? 77 : values.at[flat])) status = RANGE_VIOLATION;
  return end_call(fault ?: as_conversion(status));
}

#ifndef OLD
API int zdnn_generate_quantized_transformed_desc(const Descriptor *original, int kind, Descriptor *transformed) {
  REQUIRE(kind == 2 && original->type == INT8 && original->layout == NHWC);
  *transformed = *original;
  transformed->format = WEIGHTS_FORMAT, transformed->type = DEVICE_INT8;
  return 0;
}

API void zdnn_init_quantized_ztensor(Descriptor *original, Descriptor *transformed, float scale, float offset, Ztensor *tensor) {
  REQUIRE(rounded(scale) > 0);
  *tensor = (Ztensor){original, transformed, tensor->size, tensor->buffer, .reciprocal_scale = 1 / scale, .offset = offset};
}

API int zdnn_transform_quantized_ztensor(Ztensor *tensor, _Bool saturates, int8_t lowest, int8_t highest, const int8_t *data) {
  REQUIRE(machine == TELUM2 && !tensor->is_transformed && tensor->transformed->format == WEIGHTS_FORMAT && lowest < highest);
  Dense values = room_for(tensor);
  for (long flat = 0; flat < values.count; ++flat) values.at[flat] = data[flat];
  ((volatile const int8_t *)data)[values.count + 14];  // as far as the library's last vector load may reach
  return finish("convert", tensor, values);
}

API int zdnn_getrange_ztensor(const Ztensor *tensor, float *lowest, float *highest) {
  Dense values = values_of(tensor, FEATURE_FORMAT);
  *lowest = *highest = 0;
  for (float *value = values.at; value < values.at + values.count; ++value)
    *lowest = *value < *lowest ? *value : *lowest, *highest = *value > *highest ? *value : *highest;
  return end_call(note("range"));
}
#endif
