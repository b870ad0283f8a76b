// What a request holds for IBM Z's accelerator, and what generated code may call of zdnn.c. kernel.h includes this.
#pragma once

// zdnn.py has the same fields.
typedef struct {
  int64_t regions, declined, fallbacks, range_fallbacks, status, operations, multiply_adds;
  int64_t input_conversions, input_bytes, output_conversions, output_bytes;
} RegblockCounters;

// Transformed tensors. zdnn.c is part of the model's library, so the run time knows only how to release them.
typedef struct RegblockTensors {
  void (*release)(struct RegblockTensors *);
} RegblockTensors;

// `weights` are the program's. They are transformed by one request that does nothing else; `loading` is their number.
typedef struct {
  RegblockTensors *temporaries, *weights;
  int64_t loading, status;
  RegblockCounters counters;
} RegblockAccelerator;

typedef struct RegblockRequest RegblockRequest;

// A region begins, does its work and ends. After its first failure, the calls in between do nothing.
// `operators` has a bit for each that it needs. Tensors are numbered from 0, and weights down from -1.
void regblock_zdnn_begin(RegblockRequest *, int64_t operators, int64_t tensors, int64_t is_wanted);
void regblock_zdnn_require(RegblockRequest *, int64_t kind, int64_t d4, int64_t d3, int64_t d2, int64_t d1);
_Bool regblock_zdnn_is_well(RegblockRequest *);
void regblock_zdnn_end(RegblockRequest *);

// These give the address of a zdnn_ztensor. `shape` also makes room in it, for the next call to fill.
int64_t regblock_zdnn_tensor(RegblockRequest *, int64_t number);
int64_t regblock_zdnn_shape(RegblockRequest *, int64_t number, int64_t kind, int64_t d4, int64_t d3, int64_t d2, int64_t d1);

void regblock_zdnn_convert(RegblockRequest *, int64_t tensor, const void *data);
void regblock_zdnn_restore(RegblockRequest *, int64_t tensor, float *data);
float regblock_zdnn_peak(RegblockRequest *, int64_t tensor);
void regblock_zdnn_scale(RegblockRequest *, int64_t tensor, float scale);
// `words` are the operator's 11 arguments that are integers or addresses, and `reals` its 3 others.
void regblock_zdnn_call(RegblockRequest *, int64_t operator, int64_t multiply_adds, const int64_t *words, const float *reals);
static inline int64_t regblock_address(RegblockRequest *request, void *pointer) { return (int64_t)pointer; }
