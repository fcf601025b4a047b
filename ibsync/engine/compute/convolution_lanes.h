// The body of convolution.cpp, included once for each instruction set, after kLanes, kTileRows and
// kTileColumns. A Vector holds the same value of kLanes images.

using Vector = float __attribute__((vector_size(4 * kLanes), may_alias));
using Indices = int32_t __attribute__((vector_size(4 * kLanes)));
using Tile = Vector[kTileRows][kTileColumns];

// Room for so many vectors, not cleared.
class Scratch {
 public:
  explicit Scratch(int64_t count) : floats_(new float[(count + 1) * kLanes]) {}
  Vector* get() const {
    return reinterpret_cast<Vector*>((reinterpret_cast<uintptr_t>(floats_.get()) + sizeof(Vector)) &
                                     -sizeof(Vector));
  }
  float* floats() const { return reinterpret_cast<float*>(get()); }

 private:
  std::unique_ptr<float[]> floats_;
};

[[gnu::always_inline]] inline void Transpose(Vector (&square)[kLanes]) {
  Indices low;
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) low[i] = i / 2 + i % 2 * kLanes;
#pragma GCC unroll 4
  for (int round = 1; round < kLanes; round *= 2) {
    Vector next[kLanes];
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) {
      next[i] =
          __builtin_shuffle(square[i / 2], square[i / 2 + kLanes / 2], low + i % 2 * (kLanes / 2));
    }
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) square[i] = next[i];
  }
}

// Takes `length` values from each of `count` images that lie `stride` apart. Other lanes get 0.
inline void ToLanes(const float* from, int64_t stride, int count, int64_t length, Vector* to) {
  if (length < kLanes || count < kLanes) {
    for (int64_t i = 0; i < length; ++i) {
      to[i] = Vector{};
      for (int lane = 0; lane < count; ++lane) to[i][lane] = from[lane * stride + i];
    }
    return;
  }
  for (int64_t next = 0; next < length; next += kLanes) {
    const int64_t start = std::min(next, length - kLanes);  // The last square overlaps.
    Vector square[kLanes];
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) std::memcpy(&square[i], from + i * stride + start, 4 * kLanes);
    Transpose(square);
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) to[start + i] = square[i];
  }
}

inline void FromLanes(const Vector* from, int64_t stride, int count, int64_t length, float* to) {
  if (length < kLanes || count < kLanes) {
    for (int lane = 0; lane < count; ++lane) {
      for (int64_t i = 0; i < length; ++i) to[lane * stride + i] = from[i][lane];
    }
    return;
  }
  for (int64_t next = 0; next < length; next += kLanes) {
    const int64_t start = std::min(next, length - kLanes);
    Vector square[kLanes];
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) square[i] = from[start + i];
    Transpose(square);
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) std::memcpy(to + i * stride + start, &square[i], 4 * kLanes);
  }
}

[[gnu::always_inline]] inline float SumOfLanes(Vector value) {
  Indices lanes;
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) lanes[i] = i;
#pragma GCC unroll 4
  for (int half = kLanes / 2; half > 0; half /= 2) value += __builtin_shuffle(value, lanes ^ half);
  return value[0];
}

// A loop of `count` turns that advances both factors of a product.
struct Steps {
  int64_t count, left, right;
};

// Calls finish(i, j, the sum over both loops of left(i)[...] * right(j)[...]) for all i and j.
// All three products of a convolution have this form. Sums stay in registers, a tile at a time.
template <typename Left, typename Right, typename Finish>
[[gnu::always_inline]] inline void Multiply(int64_t rows, Left left, int64_t columns, Right right,
                                            Steps outer, Steps inner, Finish finish) {
  for (int64_t row = 0; row < rows; row += kTileRows) {
    // A tile that hangs over the edge repeats the last row or column, and drops those sums.
    const Vector* lefts[kTileRows];
#pragma GCC unroll 8
    for (int i = 0; i < kTileRows; ++i) lefts[i] = left(std::min(row + i, rows - 1));
    for (int64_t column = 0; column < columns; column += kTileColumns) {
      decltype(right(0)) rights[kTileColumns];
#pragma GCC unroll 8
      for (int j = 0; j < kTileColumns; ++j) rights[j] = right(std::min(column + j, columns - 1));
      Tile sums = {};
      for (int64_t turn = 0; turn < outer.count; ++turn) {
        int64_t l = turn * outer.left, r = turn * outer.right;
        for (int64_t step = inner.count; step > 0; --step, l += inner.left, r += inner.right) {
#pragma GCC unroll 8
          for (int j = 0; j < kTileColumns; ++j) {
#pragma GCC unroll 8
            for (int i = 0; i < kTileRows; ++i) sums[i][j] += lefts[i][l] * rights[j][r];
          }
        }
      }
#pragma GCC unroll 8
      for (int i = 0; i < kTileRows; ++i) {
#pragma GCC unroll 8
        for (int j = 0; j < kTileColumns; ++j) {
          if (row + i < rows && column + j < columns) finish(row + i, column + j, sums[i][j]);
        }
      }
    }
  }
}

// One group of kLanes images: its sizes in vectors, and its padded images and full maps.
struct Group {
  explicit Group(const Convolution& convolution) : c(convolution) {
    for (int64_t i = 0; i < pixels; ++i) {
      corners[i] = i / c.columns.results * c.rows.stride * padded_row +
                   i % c.columns.results * c.columns.stride * c.channels;
    }
    for (int64_t i = 0; i < patch; ++i) taps[i] = i / patch_row * padded_row + i % patch_row;
    std::fill_n(padded.floats(), padded_size * kLanes, 0.0f);
  }

  Vector* Row(const Scratch& image, int64_t y) const {
    return image.get() + (y + c.rows.pad) * padded_row + c.columns.pad * c.channels;
  }

  void Load(const float* images, int count) const {
    for (int64_t y = 0; y < c.rows.size; ++y) {
      ToLanes(images + y * row, image_size, count, row, Row(padded, y));
    }
  }

  const Convolution c;
  const int64_t row = c.columns.size * c.channels, image_size = c.rows.size * row;
  const int64_t padded_row = row + 2 * c.columns.pad * c.channels;
  const int64_t padded_size = (c.rows.size + 2 * c.rows.pad) * padded_row;
  const int64_t patch_row = c.columns.kernel * c.channels, patch = c.rows.kernel * patch_row;
  const int64_t pixels = c.rows.results * c.columns.results;
  const int64_t top_size =
      c.outputs * (c.is_pooled ? c.pooled_rows.results * c.pooled_columns.results : pixels);
  // To the pooling kernels, the lanes are just more channels.
  const Pooling pooling{c.pooled_rows, c.pooled_columns, c.outputs* kLanes};
  const Scratch padded{padded_size}, maps{pixels * c.outputs}, pooled{c.is_pooled ? top_size : 0};
  // Where each output pixel's patch starts in `padded`, and where each weight meets a patch.
  const std::unique_ptr<int64_t[]> corners{new int64_t[pixels]}, taps{new int64_t[patch]};
};

inline void Forward(const Convolution& convolution, const float* images, const float* weights,
                    const float* bias, float* top, int32_t* winners) {
  const Group g(convolution);
  const int64_t outputs = g.c.outputs, patch = g.patch;
  const Vector* padded = g.padded.get();
  Vector* maps = g.maps.get();
  for (int64_t first = 0; first < g.c.images; first += kLanes) {
    const int count = std::min<int64_t>(kLanes, g.c.images - first);
    g.Load(images + first * g.image_size, count);
    Multiply(
        g.pixels, [&](int64_t pixel) { return padded + g.corners[pixel]; }, outputs,
        [=](int64_t output) { return weights + output * patch; },
        {g.c.rows.kernel, g.padded_row, g.patch_row}, {g.patch_row, 1, 1},
        [=](int64_t pixel, int64_t output, Vector sum) {
          maps[pixel * outputs + output] = sum + bias[output];
        });
    if (g.c.is_pooled) {
      MaxPool(g.pooling, g.maps.floats(), g.pooled.floats(), winners + first * g.top_size);
    }
    const Vector* result = g.c.is_pooled ? g.pooled.get() : maps;
    FromLanes(result, g.top_size, count, g.top_size, top + first * g.top_size);
  }
}

inline void AddWeightGradient(const Group& g, float* weight_gradient, float* bias_gradient) {
  constexpr int64_t kBandPixels = 96;  // So that a band's part of both factors stays in cache.
  const int64_t outputs = g.c.outputs, width = g.c.columns.results, patch = g.patch;
  const int64_t band = std::max<int64_t>(kBandPixels / width, 1);
  for (int64_t y = 0; y < g.c.rows.results; y += band) {
    const int64_t height = std::min(band, g.c.rows.results - y);
    const Vector* maps = g.maps.get() + y * width * outputs;
    const Vector* padded = g.padded.get() + g.corners[y * width];
    Multiply(
        outputs, [=](int64_t output) { return maps + output; }, patch,
        [&](int64_t tap) { return padded + g.taps[tap]; },
        {height, width * outputs, g.c.rows.stride * g.padded_row},
        {width, outputs, g.c.columns.stride * g.c.channels},
        [=](int64_t output, int64_t tap, Vector sum) {
          weight_gradient[output * patch + tap] += SumOfLanes(sum);
        });
    for (int64_t output = 0; output < outputs; ++output) {
      Vector sum = {};
      for (int64_t pixel = 0; pixel < height * width; ++pixel)
        sum += maps[pixel * outputs + output];
      bias_gradient[output] += SumOfLanes(sum);
    }
  }
}

inline void Backward(const Convolution& convolution, const float* images, const float* weights,
                     const float* top_gradient, const int32_t* winners, float* image_gradient,
                     float* weight_gradient, float* bias_gradient) {
  const Group g(convolution);
  const Scratch padded_gradient(image_gradient ? g.padded_size : 0);
  const int64_t outputs = g.c.outputs, *corners = g.corners.get(), *taps = g.taps.get();
  Vector *maps = g.maps.get(), *spread = padded_gradient.get();
  for (int64_t first = 0; first < g.c.images; first += kLanes) {
    const int count = std::min<int64_t>(kLanes, g.c.images - first);
    g.Load(images + first * g.image_size, count);
    ToLanes(top_gradient + first * g.top_size, g.top_size, count, g.top_size,
            g.c.is_pooled ? g.pooled.get() : maps);
    if (g.c.is_pooled) {
      MaxPoolBackward(g.pooling, g.pooled.floats(), winners + first * g.top_size, g.maps.floats());
    }
    AddWeightGradient(g, weight_gradient, bias_gradient);
    if (!image_gradient) continue;
    std::fill_n(padded_gradient.floats(), g.padded_size * kLanes, 0.0f);
    Multiply(
        g.pixels, [=](int64_t pixel) { return maps + pixel * outputs; }, g.patch,
        [=](int64_t tap) { return weights + tap; }, {1, 0, 0}, {outputs, 1, g.patch},
        [=](int64_t pixel, int64_t tap, Vector sum) { spread[corners[pixel] + taps[tap]] += sum; });
    for (int64_t y = 0; y < g.c.rows.size; ++y) {
      FromLanes(g.Row(padded_gradient, y), g.image_size, count, g.row,
                image_gradient + first * g.image_size + y * g.row);
    }
  }
}

constexpr ConvolutionKernels kKernels{kLanes, Forward, Backward};
