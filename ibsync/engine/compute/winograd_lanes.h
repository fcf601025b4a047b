// The body of winograd.cpp, included once for each instruction set, after kLanes. A Vector holds
// neighbouring channels. Where these do not fill whole vectors, the last overlaps the one before.

using Vector = float __attribute__((vector_size(4 * kLanes), may_alias, aligned(4)));

[[gnu::always_inline]] inline Vector& At(float* place) { return *reinterpret_cast<Vector*>(place); }
[[gnu::always_inline]] inline Vector At(const float* place) {
  return *reinterpret_cast<const Vector*>(place);
}

// Multiplies by the matrix, or by its transpose. The rows of p and -p share their products.
template <const auto& kMatrix, bool kTransposed, int kIn, int kOut>
[[gnu::always_inline]] inline void Apply(const Vector (&in)[kIn], Vector (&out)[kOut]) {
  constexpr int kLast = kMatrix.rows - 1;
  const Vector zero = -Vector{};  // Unlike +0, it can be added without an instruction.
#pragma GCC unroll 8
  for (int i = 0; i < kOut; ++i) out[i] = zero;
#pragma GCC unroll 8
  for (int i = 0; i <= kLast; ++i) {
    const bool is_pair = i != 0 && i != kLast;
    if (is_pair && i % 2 == 0) continue;
    const int other = is_pair ? i + 1 : i;
    Vector halves[2] = {zero, zero};
    if constexpr (kTransposed) {
      halves[0] = is_pair ? in[i] + in[other] : in[i];
      halves[1] = is_pair ? in[i] - in[other] : in[i];
    }
#pragma GCC unroll 8
    for (int j = 0; j < kMatrix.columns; ++j) {
      if (kMatrix.at[i][j] == 0) continue;
      if constexpr (kTransposed) {
        out[j] += kMatrix.at[i][j] * halves[j % 2];
      } else {
        halves[is_pair ? j % 2 : 0] += kMatrix.at[i][j] * in[j];
      }
    }
    if constexpr (!kTransposed) {
      out[other] = halves[0] - halves[1];
      out[i] = halves[0] + halves[1];
    }
  }
}

// Applies the matrix along both axes of a square, for all channels. The functions are
// load(index in the square, channel) and store(index, channel, value, lanes that are repeats).
template <const auto& kMatrix, bool kTransposed, typename Load, typename Store>
[[gnu::always_inline]] inline void Transform(int64_t channels, Load load, Store store) {
  constexpr int kIn = kTransposed ? kMatrix.rows : kMatrix.columns;
  constexpr int kOut = kTransposed ? kMatrix.columns : kMatrix.rows;
  for (int64_t next = 0; next < channels; next += kLanes) {
    const int64_t channel = std::min(next, channels - kLanes);
    Vector half_way[kIn][kOut], in[kIn], out[kOut];
#pragma GCC unroll 1
    for (int y = 0; y < kIn; ++y) {
#pragma GCC unroll 8
      for (int x = 0; x < kIn; ++x) in[x] = load(y * kIn + x, channel);
      Apply<kMatrix, kTransposed>(in, half_way[y]);
    }
#pragma GCC unroll 1
    for (int x = 0; x < kOut; ++x) {
#pragma GCC unroll 8
      for (int y = 0; y < kIn; ++y) in[y] = half_way[y][x];
      Apply<kMatrix, kTransposed>(in, out);
#pragma GCC unroll 8
      for (int y = 0; y < kOut; ++y) store(y * kOut + x, channel, out[y], next - channel);
    }
  }
}

// A matrix for each point, not cleared. Rows and matrices lie an odd number of half cache lines
// apart, or of whole ones for wide vectors, so that they spread over the cache's sets.
struct Spectrum {
  Spectrum(int64_t points, int64_t rows, int64_t length)
      : columns(length),
        row((length + kLanes - 1) / kLanes * kLanes | kLanes),
        plane((rows * row + 15) / 16 * 16 | 16),
        storage(new float[points * plane + 16]),
        data(storage.get() + -reinterpret_cast<uintptr_t>(storage.get()) % 64 / 4) {}

  const int64_t columns, row, plane;
  const std::unique_ptr<float[]> storage;
  float* const data;
};

template <const auto& kMatrix, typename Load>
[[gnu::always_inline]] inline void Evaluate(Load load, const Spectrum& to, int64_t row) {
  Transform<kMatrix, false>(to.columns, load,
                            [start = to.data + row * to.row, plane = to.plane](
                                int i, int64_t c, Vector value, int repeats) {
                              // Products read whole vectors, and a stray denormal in the last would
                              // slow them.
                              if (repeats) At(start + i * plane + c + repeats) = Vector{};
                              At(start + i * plane + c) = value;
                            });
}

template <const auto& kMatrix, typename Store>
[[gnu::always_inline]] inline void Interpolate(const Spectrum& from, int64_t row, Store store) {
  Transform<kMatrix, true>(
      from.columns,
      [start = from.data + row * from.row, plane = from.plane](int i, int64_t c) -> Vector {
        return At(start + i * plane + c);
      },
      store);
}

struct Product {
  int64_t rows, depth;
  const float* left;
  int64_t left_row, left_step;
  const float* right;
  float* result;
  int64_t row;  // Of both `right` and `result`.
  bool adds;
};

// Takes kRows at a time from row `first` on, and what is left over in smaller tiles.
template <int kVectors, int kRows = 12 / kVectors>
inline void MultiplyColumns(const Product p, int64_t column, int64_t first = 0) {
  for (; first + kRows <= p.rows; first += kRows) {
    const float *left = p.left + first * p.left_row, *right = p.right + column;
    Vector sums[kRows][kVectors] = {};
#pragma GCC unroll 2
    for (int64_t step = 0; step < p.depth; ++step, left += p.left_step, right += p.row) {
#pragma GCC unroll 12
      for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 3
        for (int j = 0; j < kVectors; ++j)
          sums[i][j] += left[i * p.left_row] * At(right + j * kLanes);
      }
    }
#pragma GCC unroll 12
    for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 3
      for (int j = 0; j < kVectors; ++j) {
        Vector& result = At(p.result + (first + i) * p.row + column + j * kLanes);
        result = p.adds ? result + sums[i][j] : sums[i][j];
      }
    }
  }
  if constexpr (kRows > 1) {
    if (first < p.rows) MultiplyColumns<kVectors, kRows / 2>(p, column, first);
  }
}

// At one point: result = left x right or left' x right, over `tiles` rows of left.
inline void Multiply(int point, int64_t tiles, const Spectrum& left, bool transposed,
                     const Spectrum& right, const Spectrum& result, bool adds = false) {
  const Product p{transposed ? left.columns : tiles,
                  transposed ? tiles : left.columns,
                  left.data + point * left.plane,
                  transposed ? 1 : left.row,
                  transposed ? left.row : 1,
                  right.data + point * right.plane,
                  result.data + point * result.plane,
                  right.row,
                  adds};
  int64_t vectors = (right.columns + kLanes - 1) / kLanes, column = 0;
  if (vectors == 1) return MultiplyColumns<1>(p, 0);
  for (; vectors > 3 || vectors == 2; vectors -= 2, column += 2 * kLanes) {
    MultiplyColumns<2>(p, column);
  }
  if (vectors) MultiplyColumns<3>(p, column);
}

template <int kKernel>
class Convolver {
 public:
  explicit Convolver(const Winograd& convolution) : c_(convolution) {}

  void Forward(const float* images, const float* weights, const float* bias, float* top) {
    const Spectrum filters(kPoints, c_.channels, c_.outputs);
    for (int64_t group = 0; group < c_.groups; ++group) {
      const float* offsets = bias + group * c_.outputs;
      LoadFilters(weights + group * filter_floats_, c_.channels, filters);
      for (int64_t first = 0; first < tiles_; first += block_) {
        const int64_t count = std::min(block_, tiles_ - first);
        for (int64_t i = 0; i < count; ++i) {
          Load<kOfPatch>(images + group * c_.channels, first + i, patches_, i);
        }
        for (int p = 0; p < kPoints; ++p) Multiply(p, count, patches_, false, filters, results_);
        for (int64_t i = 0; i < count; ++i) {
          const auto pixels = Pixels<kTile>(top + group * c_.outputs, first + i, waste_.data());
          Interpolate<kOfTile>(results_, i, [&](int pixel, int64_t c, Vector value, int) {
            At(pixels[pixel] + c) = value + At(offsets + c);
          });
        }
      }
    }
  }

  void Backward(const float* images, const float* weights, const float* top, float* for_images,
                float* for_weights, float* for_bias) {
    const Spectrum filters(for_images ? kPoints : 0, c_.outputs, c_.channels);
    const int64_t image_floats = c_.rows.size * c_.columns.size * c_.groups * c_.channels;
    if (for_images) std::fill_n(for_images, c_.images * image_floats, 0.0f);
    std::fill_n(for_bias, c_.groups * c_.outputs, 0.0f);
    for (int64_t group = 0; group < c_.groups; ++group) {
      const Spectrum for_filters(kPoints, c_.outputs, c_.channels);
      if (for_images) LoadFilters(weights + group * filter_floats_, c_.outputs, filters);
      for (int64_t first = 0; first < tiles_; first += block_) {
        const int64_t count = std::min(block_, tiles_ - first);
        for (int64_t i = 0; i < count; ++i) {
          Load<kOfPatch>(images + group * c_.channels, first + i, patches_, i);
          Load<kOfTile>(top + group * c_.outputs, first + i, results_, i);
          // A polynomial's value at (1, 1) is the sum of its coefficients.
          const float* sums = results_.data + (kSide + 1) * results_.plane + i * results_.row;
          for (int64_t k = 0; k < c_.outputs; ++k) for_bias[group * c_.outputs + k] += sums[k];
        }
        for (int p = 0; p < kPoints; ++p) {
          Multiply(p, count, results_, true, patches_, for_filters, first > 0);
          if (for_images) Multiply(p, count, results_, false, filters, patches_);
        }
        for (int64_t i = 0; for_images && i < count; ++i) {
          AddPatch(i, for_images + group * c_.channels, first + i);
        }
      }
      for (int64_t k = 0, length = c_.channels; k < c_.outputs; ++k) {
        float* filter = for_weights + group * filter_floats_ + k * kTaps * length;
        Interpolate<kOfFilter>(for_filters, k, [=](int tap, int64_t c, Vector value, int) {
          At(filter + tap * length + c) = value;
        });
      }
    }
  }

 private:
  static constexpr int kSide = kTile + kKernel - 1, kPoints = kSide * kSide;
  static constexpr int kTaps = kKernel * kKernel;
  static constexpr auto kOfTile = Powers<kSide, kTile>(false);
  static constexpr auto kOfFilter = Powers<kSide, kKernel>(true);
  static constexpr auto kOfPatch = Numerators<kSide>();

  // The pixels of a tile in the top, or of its patch in the images. Those outside are `outside`.
  template <int kSize, typename Float>
  std::array<Float*, kSize * kSize> Pixels(Float* data, int64_t tile, Float* outside) const {
    constexpr bool kIsTop = kSize == kTile;
    const int64_t height = kIsTop ? c_.rows.results : c_.rows.size;
    const int64_t width = kIsTop ? c_.columns.results : c_.columns.size;
    const int64_t pixel = c_.groups * (kIsTop ? c_.outputs : c_.channels);
    const int64_t image = tile / across_ / down_;
    const int64_t top = tile / across_ % down_ * kTile - (kIsTop ? 0 : c_.rows.pad);
    const int64_t left = tile % across_ * kTile - (kIsTop ? 0 : c_.columns.pad);
    std::array<Float*, kSize * kSize> pixels;
    for (int64_t i = 0, y = top; i < kSize; ++i, ++y) {
      for (int64_t j = 0, x = left; j < kSize; ++j, ++x) {
        const bool inside = uint64_t(y) < uint64_t(height) && uint64_t(x) < uint64_t(width);
        pixels[i * kSize + j] =
            inside ? data + ((image * height + y) * width + x) * pixel : outside;
        // The processor does not foresee the next tiles of so many short rows.
        for (int64_t c = 0; j < kTile && c < std::min<int64_t>(pixel, 64); c += 16) {
          __builtin_prefetch(pixels[i * kSize + j] + 2 * kTile * pixel + c);
        }
      }
    }
    return pixels;
  }

  template <const auto& kMatrix>
  void Load(const float* data, int64_t tile, const Spectrum& to, int64_t row) const {
    const auto pixels = Pixels<kMatrix.columns>(data, tile, zeros_.data());
    Evaluate<kMatrix>([&](int pixel, int64_t c) { return At(pixels[pixel] + c); }, to, row);
  }

  static void LoadFilters(const float* weights, int64_t count, const Spectrum& to) {
    for (int64_t i = 0, length = to.columns; i < count; ++i, weights += kTaps * length) {
      Evaluate<kOfFilter>([=](int tap, int64_t c) { return At(weights + tap * length + c); }, to,
                          i);
    }
  }

  void AddPatch(int64_t row, float* images, int64_t tile) {
    const auto pixels = Pixels<kSide>(images, tile, waste_.data());
    Vector lanes;
    for (int i = 0; i < kLanes; ++i) lanes[i] = i;
    Interpolate<kOfPatch>(patches_, row, [&](int pixel, int64_t c, Vector value, int repeats) {
      At(pixels[pixel] + c) += lanes >= float(repeats) ? value : 0;
    });
  }

  const Winograd c_;
  const int64_t down_ = (c_.rows.results + kTile - 1) / kTile;
  const int64_t across_ = (c_.columns.results + kTile - 1) / kTile;
  const int64_t tiles_ = c_.images * down_ * across_;
  const int64_t filter_floats_ = c_.outputs * kTaps * c_.channels;
  // Few tiles at a time stay in cache, but large filters must be worth reading from memory.
  const int64_t block_ = c_.outputs * c_.channels > 4096 ? 96 : 24;
  const Spectrum patches_{kPoints, block_, c_.channels}, results_{kPoints, block_, c_.outputs};
  const std::vector<float> zeros_ = std::vector<float>(std::max(c_.channels, c_.outputs));
  std::vector<float> waste_ = zeros_;
};

template <int kKernel>
constexpr WinogradKernels kKernelsOf{
    [](const Winograd& c, auto... arrays) { Convolver<kKernel>(c).Forward(arrays...); },
    [](const Winograd& c, auto... arrays) { Convolver<kKernel>(c).Backward(arrays...); }};
constexpr WinogradKernels kKernels[] = {kKernelsOf<3>, kKernelsOf<5>};
