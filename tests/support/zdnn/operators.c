// The stand-in's operators. Each computes in float32, and rounds to DLFLOAT16 whatever the accelerator would store.
#include <math.h>

#include "stand_in.h"

#define HAS_SHAPE(x, a, b, c, d) ((x).d4 == (a) && (x).d3 == (b) && (x).d2 == (c) && (x).d1 == (d))
#define ALIKE(x, y) HAS_SHAPE(x, (y).d4, (y).d3, (y).d2, (y).d1)
#define EACH(index, count) for (long index = 0; index < (count); ++index)

static Dense features(const Ztensor *tensor) { return REQUIRE(tensor->transformed->layout == NHWC), values_of(tensor, FEATURE_FORMAT); }
static float larger(float a, float b) { return a > b || a != a ? a : b; }
static float smaller(float a, float b) { return -larger(-a, -b); }
static double sigmoid(double x) { return 1 / (1 + exp(-x)); }

#define ELEMENTWISE(name, code, format, parameters, second, expression) \
  API int zdnn_##name parameters {                                      \
    require_function(code, format);                                     \
    Dense left = features(input), right = features(second), y = room_for(output); \
    REQUIRE(ALIKE(left, y) && ALIKE(right, y) && output != input && output != second); \
    EACH(flat, y.count) {                                               \
      double a = left.at[flat], b = right.at[flat];                     \
      y.at[flat] = expression;                                          \
    }                                                                   \
    return finish(#name, output, y);                                    \
  }
#define BINARY(name, code, expression) ELEMENTWISE(name, code, 0, (Ztensor *input, Ztensor *other, Ztensor *output), other, expression)
#define UNARY(name, code, format, expression, ...) ELEMENTWISE(name, code, format, (Ztensor *input, __VA_ARGS__ Ztensor *output), input, expression)

static float rectified(float x, const float *clip, float slope) {
  REQUIRE(slope >= 0 && slope <= 1 && (!clip || rounded(*clip) >= 0));
  x = larger(x, slope ? rounded(slope) * x : 0);
  return clip && rounded(*clip) ? smaller(x, rounded(*clip)) : x;
}

BINARY(add, 16, a + b) BINARY(sub, 17, a - b) BINARY(mul, 18, a * b) BINARY(div, 19, a / b)
BINARY(min, 20, smaller(a, b)) BINARY(max, 21, larger(a, b))
UNARY(log, 32, 0, log(a)) UNARY(exp, 33, 0, exp(a)) UNARY(tanh, 50, 0, tanh(a)) UNARY(sigmoid, 51, 0, sigmoid(a))
UNARY(relu, 49, 0, rectified(a, clip, 0), const float *clip, )

API int zdnn_batchnorm(Ztensor *input, Ztensor *factors, Ztensor *terms, Ztensor *output) {
  require_function(64, 0);
  Dense x = features(input), factor = features(factors), term = features(terms), y = room_for(output);
  REQUIRE(ALIKE(x, y) && HAS_SHAPE(factor, 1, 1, 1, y.d1) && ALIKE(term, factor));
  EACH(flat, y.count) y.at[flat] = x.at[flat] * factor.at[flat % y.d1] + term.at[flat % y.d1];
  return finish("batchnorm", output, y);
}

API int zdnn_softmax(Ztensor *input, void *save_area, int takes_log, Ztensor *output) {
  require_function(52, 0);
  Dense x = features(input), y = room_for(output);
  REQUIRE(ALIKE(x, y) && x.d3 == 1 && !save_area && (takes_log == 0 || takes_log == 1));
  for (long row = 0; row < y.count; row += y.d1) {
    double peak = -INFINITY, total = 0;
    EACH(column, y.d1) peak = larger(peak, x.at[row + column]);
    EACH(column, y.d1) total += exp(x.at[row + column] - peak);
    EACH(column, y.d1) y.at[row + column] = takes_log ? x.at[row + column] - peak - log(total) : exp(x.at[row + column] - peak) / total;
  }
  return finish("softmax", output, y);
}

static void add_multiple(float *sums, float factor, const float *row, long count, long step) {
  EACH(column, count) sums[column] += factor * row[column * step];
}

static int product(const char *name, Dense a, Dense b, Dense bias, _Bool flips_a, _Bool flips_b, float scale, Ztensor *output) {
  Dense y = room_for(output);
  long rows = y.d2, columns = y.d1, depth = flips_a ? a.d2 : a.d1;
  require_function(a.d4 == b.d4 ? 113 : b.d4 == 1 ? 114 : 115, a.d4 < b.d4);
  REQUIRE(y.d3 == 1 && (a.d4 == y.d4 || a.d4 == 1) && (b.d4 == y.d4 || b.d4 == 1) && (a.d4 == y.d4 || b.d4 == y.d4));
  REQUIRE(HAS_SHAPE(a, a.d4, 1, flips_a ? depth : rows, flips_a ? rows : depth));
  REQUIRE(HAS_SHAPE(b, b.d4, 1, flips_b ? columns : depth, flips_b ? depth : columns) && HAS_SHAPE(bias, b.d4, 1, 1, columns));
  EACH(stack, y.d4) EACH(row, rows) {
    float *sums = y.at + (stack * rows + row) * columns, *left = a.at + stack % a.d4 * rows * depth;
    float *right = b.at + stack % b.d4 * depth * columns;
    EACH(k, depth)
      add_multiple(sums, left[flips_a ? k * rows + row : row * depth + k], right + (flips_b ? k : k * columns), columns, flips_b ? depth : 1);
    EACH(column, columns) sums[column] = sums[column] * scale + bias.at[stack % b.d4 * columns + column];
  }
  return finish(name, output, y);
}

API int zdnn_matmul_op(Ztensor *a, Ztensor *b, Ztensor *bias, int operation, Ztensor *output) {
  REQUIRE(operation == 0 && a->transformed->d4 == b->transformed->d4);
  return product("matmul", features(a), features(b), features(bias), 0, 0, 1, output);
}

API int zdnn_matmul_bcast_op(Ztensor *a, Ztensor *b, Ztensor *bias, int operation, Ztensor *output) {
#ifdef OLD
  REQUIRE(b->transformed->d4 == 1);
#endif
  REQUIRE(operation == 0);
  return product("matmul_bcast", features(a), features(b), features(bias), 0, 0, 1, output);
}

// The padding before an axis. Strides of 0 mean a window as large as the image.
static long padding(long extent, long result, long window, long stride, int is_same, long most_stride, long largest_image_window) {
  REQUIRE(window >= 1 && (is_same == 0 || is_same == 1) && stride <= most_stride && window <= (stride ? 64 : largest_image_window));
  if (!stride) return REQUIRE(!is_same && window == extent && result == 1), 0;
  REQUIRE(is_same ? result == (extent + stride - 1) / stride : window <= extent && result == (extent - window) / stride + 1);
  long total = (result - 1) * stride + window - extent;
  return is_same && total > 0 ? total / 2 : 0;
}

// Visits each output pixel as `sums`, and within it each pixel of `x` under the window as `pixel`.
#define EACH_RESULT EACH(image, y.d4) EACH(row, y.d3) EACH(column, y.d2) \
  for (float *sums = y.at + ((image * y.d3 + row) * y.d2 + column) * y.d1; sums; sums = 0)
#define EACH_TAP EACH(i, height) EACH(j, width) \
  for (long r = row * down + i - top, c = column * across + j - left; r >= 0 && r < x.d3 && c >= 0 && c < x.d2; r = -1) \
    for (float *pixel = x.at + ((image * x.d3 + r) * x.d2 + c) * x.d1; pixel; pixel = 0)

API int zdnn_conv2d(Ztensor *input, Ztensor *kernel, Ztensor *biases, int is_same, uint32_t down, uint32_t across, int rectifies,
                    const float *clip, Ztensor *output) {
  require_function(112, 0);
  Dense x = features(input), w = values_of(kernel, KERNEL_FORMAT), bias = features(biases), y = room_for(output);
  long height = w.d4, width = w.d3, top = padding(x.d3, y.d3, height, down, is_same, 13, 448);
  long left = padding(x.d2, y.d2, width, across, is_same, 13, 448);
  REQUIRE(!down == !across && x.d4 == y.d4 && w.d2 == x.d1 && w.d1 == y.d1 && HAS_SHAPE(bias, 1, 1, 1, y.d1) && rectifies < 2u);
  EACH_RESULT {
    add_multiple(sums, 1, bias.at, y.d1, 1);
    EACH_TAP EACH(channel, x.d1) add_multiple(sums, pixel[channel], w.at + ((i * width + j) * x.d1 + channel) * y.d1, y.d1, 1);
    EACH(channel, rectifies * y.d1) sums[channel] = rectified(sums[channel], clip, 0);
  }
  return finish("conv2d", output, y);
}

static int pool(_Bool averages, Ztensor *input, int is_same, long height, long width, long down, long across, Ztensor *output) {
  require_function(80 + averages, 0);
  Dense x = features(input), y = room_for(output);
  long top = padding(x.d3, y.d3, height, down, is_same, 30, 1024), left = padding(x.d2, y.d2, width, across, is_same, 30, 1024);
  REQUIRE(!down == !across && x.d4 == y.d4 && x.d1 == y.d1 && x.d3 <= 1024 && x.d2 <= 1024);
  EACH_RESULT EACH(channel, y.d1) {
    float peak = -INFINITY, total = 0, count = 0;
    EACH_TAP peak = larger(peak, pixel[channel]), total += pixel[channel], ++count;
    sums[channel] = averages ? total / count : peak;
  }
  return finish(averages ? "avgpool2d" : "maxpool2d", output, y);
}

#define POOL(name, averages)                                                                                                       \
  API int zdnn_##name(Ztensor *input, int is_same, uint32_t height, uint32_t width, uint32_t down, uint32_t across, Ztensor *output) { \
    return pool(averages, input, is_same, height, width, down, across, output);                                                    \
  }
POOL(maxpool2d, 0) POOL(avgpool2d, 1)

// One gate's share of `row` times the weights, plus its bias.
static float gate(const float *row, Dense weights, Dense bias, long gates, long which, long unit) {
  long column = which * weights.d1 / gates + unit;
  float sum = bias.at[column];
  EACH(k, weights.d2) sum += row[k] * weights.at[k * weights.d1 + column];
  return rounded(sum);
}

// `weights` are those of the input and their biases, and then the same for the state.
static int recurrent(Ztensor *input, Ztensor *first, Ztensor *first_cell, Ztensor **weights, int direction, Ztensor *output, Ztensor *last_cell) {
  long gates = first_cell ? 4 : 3;
  require_function(first_cell ? 96 : 97, 0), require_function(113, 0), require_function(114, 0);
  Dense x = features(input), state = features(first), cell = features(first_cell ?: first), y = room_for(output), w[4];
  long units = state.d1, batch = x.d2;
  EACH(index, 4) {
    w[index] = values_of(weights[index], FEATURE_FORMAT);
    REQUIRE(weights[index]->transformed->layout == (first_cell ? FICO : ZRH) && w[0].d1 == gates * ((units + 63) & -64));
    EACH(flat, w[index].count) REQUIRE(w[index].at[flat] == w[index].at[flat]);  // the products read the gates' padding
    REQUIRE(HAS_SHAPE(w[index], 1, 1, index % 2 ? 1 : index ? units : x.d1, w[0].d1));
  }
  REQUIRE(direction < 2u && x.d3 == 1 && HAS_SHAPE(state, 1, 1, batch, units) && ALIKE(cell, state) && HAS_SHAPE(y, x.d4, 1, batch, units));
  EACH(count, x.d4) {
    long time = direction ? x.d4 - 1 - count : count;
    float *next = y.at + time * state.count;
    EACH(row, batch) EACH(unit, units) {
      float a[4], b[4], *memory = &cell.at[row * units + unit];
      EACH(g, gates) a[g] = gate(x.at + (time * batch + row) * x.d1, w[0], w[1], gates, g, unit);
      EACH(g, gates) b[g] = gate(state.at + row * units, w[2], w[3], gates, g, unit);
      float kept = sigmoid(a[0] + b[0]), admitted = sigmoid(a[1] + b[1]);
      *memory = rounded(kept * *memory + (first_cell ? admitted * tanh(a[2] + b[2]) : (1 - kept) * tanh(a[2] + admitted * b[2])));
      next[row * units + unit] = first_cell ? rounded(sigmoid(a[3] + b[3]) * tanh(*memory)) : *memory;
    }
    state.at = next;
  }
  if (last_cell) REQUIRE(ALIKE(*last_cell->transformed, cell) && room_for(last_cell).at), store(last_cell, cell);
  return finish(first_cell ? "lstm" : "gru", output, y);
}

API int zdnn_lstm(Ztensor *input, Ztensor *first, Ztensor *first_cell, Ztensor *w, Ztensor *w_bias, Ztensor *r, Ztensor *r_bias,
                  int direction, void *work_area, Ztensor *output, Ztensor *last_cell) {
  REQUIRE(first_cell && last_cell && !work_area);
  return recurrent(input, first, first_cell, (Ztensor *[]){w, w_bias, r, r_bias}, direction, output, last_cell);
}

API int zdnn_gru(Ztensor *input, Ztensor *first, Ztensor *w, Ztensor *w_bias, Ztensor *r, Ztensor *r_bias, int direction,
                 void *work_area, Ztensor *output) {
  REQUIRE(!work_area);
  return recurrent(input, first, 0, (Ztensor *[]){w, w_bias, r, r_bias}, direction, output, 0);
}

#ifndef OLD
UNARY(sqrt, 34, 1, __builtin_sqrt(a)) UNARY(invsqrt, 35, 1, 1 / __builtin_sqrt(a + rounded(epsilon)), float epsilon, )
UNARY(gelu, 53, 1, a / 2 * (1 + tanh(0.7978845608 * a * (1 + 0.044715 * a * a))))
UNARY(leaky_relu, 49, 1, rectified(a, clip, slope), const float *clip, float slope, )

API int zdnn_matmul_transpose_op(Ztensor *a, Ztensor *b, Ztensor *bias, _Bool flips_a, _Bool flips_b, int operation, Ztensor *output) {
  require_function(113, 1), REQUIRE(operation == 0);
  return product("matmul_transpose", features(a), features(b), features(bias), flips_a, flips_b, 1, output);
}

// Only the form that leaves nothing to the CPU: the left operand is quantised on the way, and the bias is ready.
API int zdnn_quantized_matmul_op(Ztensor *a, Ztensor *b, Ztensor *bias, int operation, int8_t lowest, int8_t highest, _Bool is_unclipped,
                                 _Bool dequantizes, _Bool is_precomputed, void *work_area, Ztensor *output) {
  require_function(113, 1), REQUIRE(operation == 0 && lowest < highest && is_unclipped && !dequantizes && is_precomputed && !work_area);
  float left = rounded(a->reciprocal_scale), scale = rounded(output->reciprocal_scale) / left / rounded(b->reciprocal_scale);
  REQUIRE(!a->offset && !b->offset && !output->offset && rounded(scale) > 0);
  Dense x = features(a);
  EACH(flat, x.count) {
    float wanted = x.at[flat] * left;
    x.at[flat] = (long)smaller(larger(wanted + __builtin_copysignf(0.5f, wanted), lowest), highest);
  }
  return product("quantized_matmul", x, values_of(b, WEIGHTS_FORMAT), features(bias), 0, 0, scale, output);
}

API int zdnn_reduce(Ztensor *input, void *save_area, int operation, Ztensor *output) {
  require_function(241, 1);
  Dense x = features(input), y = room_for(output);
  REQUIRE(!save_area && (operation == 0 || operation == 2) && HAS_SHAPE(y, x.d4, x.d3, x.d2, 1));
  EACH(flat, x.count) y.at[flat / x.d1] = flat % x.d1 ? (operation ? larger : smaller)(y.at[flat / x.d1], x.at[flat]) : x.at[flat];
  return finish("reduce", output, y);
}

API int zdnn_moments(Ztensor *input, int is_sample, Ztensor *means, Ztensor *variances) {
  require_function(65, 1);
  Dense x = features(input), mean = room_for(means), variance = room_for(variances);
  REQUIRE(!is_sample && HAS_SHAPE(mean, x.d4, 1, 1, 1) && ALIKE(variance, mean));
  long size = x.count / x.d4;
  EACH(flat, x.count) mean.at[flat / size] += x.at[flat] / size;
  EACH(flat, x.count) variance.at[flat / size] += (x.at[flat] - mean.at[flat / size]) * (x.at[flat] - mean.at[flat / size]) / size;
  int status = store(variances, variance);
  return finish("moments", means, mean) ?: status;
}

API int zdnn_layernorm(Ztensor *input, Ztensor *means, Ztensor *variances, float beta, float gamma, float epsilon, Ztensor *output) {
  require_function(66, 1);
  Dense x = features(input), mean = features(means), variance = features(variances), y = room_for(output);
  REQUIRE(ALIKE(x, y) && HAS_SHAPE(mean, x.d4, 1, 1, 1) && ALIKE(variance, mean));
  long size = x.count / x.d4;
  EACH(flat, x.count) y.at[flat] = (x.at[flat] - mean.at[flat / size]) / __builtin_sqrtf(variance.at[flat / size] + rounded(epsilon)) * gamma + beta;
  return finish("layernorm", output, y);
}
#endif
