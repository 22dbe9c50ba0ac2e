// A product of quaternion matrices as a batch of 8 real ones, one for each lane of a Mixed. An
// operand is mixed into 8 planes as it is packed, and a panel's 8 sums are unmixed as they are
// stored. So the micro-kernel reads one float of a row for each term, where the convolution's reads
// eight, which long rows would have to fetch from the second-level cache.
#include "backend/cpu/quaternion_matrices.hpp"

#include "backend/cpu/kernels.hpp"
#include "backend/cpu/matrix_tile.hpp"
#include "caffe/error.hpp"

namespace caffe::cpu {

// A unit is a group and a panel. The result is (groups, panels, planes, terms, columns).
struct PackPlanesJob {
  Index terms, columns, term_stride, column_stride;
  bool conjugates;
  const float* weights;
  float* packed;
};

// A unit is a group, a block of rows and a share of the panels.
struct PlaneProductJob {
  QuaternionRows shape;
  Index blocks, shares;
  const float *from, *packed, *bias;
  float* to;
};

// The same, where the rows are outputs and the panels are of inputs.
struct PlaneGradientJob {
  QuaternionRows shape;
  Index blocks, shares;
  const float *input, *output_gradient;
  Accumulator gradient;
};

namespace {

constexpr int kPlanes = 8;

// Each component of L quaternions. What follows is kernel/quaternion.hpp for this arrangement.
template <int L>
using Components = Array<Pack<L>, 4>;

enum class Factor { kLeft, kRight };

constexpr int odd_lane(int lane) { return 2 * lane + 1; }

template <int L>
CAFFE_INLINE Components<L> hadamard(const Components<L>& q) {
  const Pack<L> a = q[0] + q[1], b = q[0] - q[1], c = q[2] + q[3], d = q[2] - q[3];
  return {a + c, a - c, b + d, b - d};
}

// Those past `count` are zero.
template <int L>
CAFFE_INLINE Components<L> load_components(const float* from, Index stride, Index count) {
  float gathered[4 * L];
  if (count < L || stride != 4) {
    for (int i = 0; i < L; ++i)
      (i < count ? Quad::load(from + i * stride) : Quad{}).store(gathered + 4 * i);
    from = gathered;
  }
  Components<L> q{Pack<L>::load(from), Pack<L>::load(from + L), Pack<L>::load(from + 2 * L),
                  Pack<L>::load(from + 3 * L)};
  CAFFE_UNROLL
  for (int round = 0; round < 2; ++round) {
    q = {shuffle<even_lane>(q[0], q[1]), shuffle<even_lane>(q[2], q[3]),
         shuffle<odd_lane>(q[0], q[1]), shuffle<odd_lane>(q[2], q[3])};
  }
  return q;
}

// Mixes `count` quaternions, `stride` apart, into a row of each plane, up to a whole vector.
template <int L, Factor F>
CAFFE_INLINE void pack_row(const float* from, Index stride, Index count, bool conjugates, float* to,
                           Index plane) {
  for (Index i = 0; i < count; i += L, to += L) {
    Components<L> q = load_components<L>(from + i * stride, stride, count - i);
    if (conjugates) q = {q[0], q[1] * -1.f, q[2] * -1.f, q[3] * -1.f};
    const Components<L> sums = hadamard(q);
    const Components<L> plain = F == Factor::kLeft ? Components<L>{q[0], q[3], q[1], q[2]}
                                                   : Components<L>{q[0], q[2], q[3], q[1]};
    CAFFE_UNROLL
    for (int p = 0; p < 4; ++p) plain[p].store(to + p * plane), sums[p].store(to + (4 + p) * plane);
  }
}

// Unmixes `count` sums from a row of each plane. `addend` may be null, or `to` itself.
template <int L>
CAFFE_INLINE void store_row(const float* from, Index plane, Index count, const float* addend,
                            float* to) {
  for (Index i = 0; i < count; i += L) {
    const auto sum = [&](int p) CAFFE_INLINE_LAMBDA { return Pack<L>::load(from + p * plane + i); };
    Components<L> q = hadamard(Components<L>{sum(4), sum(5), sum(6), sum(7)});
    q = {sum(0) * 2.f - q[0] * 0.25f, q[1] * 0.25f - sum(1) * 2.f, q[2] * 0.25f - sum(2) * 2.f,
         q[3] * 0.25f - sum(3) * 2.f};
    CAFFE_UNROLL
    for (int round = 0; round < 2; ++round) {
      q = {shuffle<zipped_lane<L, 0>>(q[0], q[2]), shuffle<zipped_lane<L, 1>>(q[0], q[2]),
           shuffle<zipped_lane<L, 0>>(q[1], q[3]), shuffle<zipped_lane<L, 1>>(q[1], q[3])};
    }
    if (i + L <= count) {
      CAFFE_UNROLL
      for (int v = 0; v < 4; ++v) {
        const Index at = 4 * i + v * L;
        (addend ? q[v] + Pack<L>::load(addend + at) : q[v]).store(to + at);
      }
      continue;
    }
    float last[4 * L];
    CAFFE_UNROLL
    for (int v = 0; v < 4; ++v) q[v].store(last + v * L);
    for (Index at = 4 * i; at < 4 * count; ++at)
      to[at] = last[at - 4 * i] + (addend ? addend[at] : 0);
  }
}

// An odd count of cache lines, so that rows and planes this far apart fall in different sets.
CAFFE_INLINE Index odd_lines(Index floats) { return (ceil_div(floats, 16) | 1) * 16; }

// The same product in each plane. The sums are (rows, planes, columns).
template <int L, int Vectors>
CAFFE_INLINE void multiply_planes(MatrixTile tile, Index plane, Index panel_plane, float* sums) {
  constexpr int kWidth = L * Vectors;
  for (int p = 0; p < kPlanes; ++p, tile.from += plane, tile.panel += panel_plane, sums += kWidth) {
    multiply_rows<L, Vectors>(tile, [&](Index row, int column, Pack<L> values) CAFFE_INLINE_LAMBDA {
      values.store(sums + row * kPlanes * kWidth + column);
    });
  }
}

struct Share {
  Index group, first_row, rows, first_column, end_column;
};

template <int L, class Job>
CAFFE_INLINE Share share_of(const Job& job, Index unit, Index rows, Index columns) {
  const Index share = unit % job.shares, block = unit / job.shares % job.blocks;
  const Index first = rows * block / job.blocks, panels = ceil_div(columns, 2 * L);
  return {unit / job.shares / job.blocks, first, rows * (block + 1) / job.blocks - first,
          panels * share / job.shares * 2 * L,
          min(panels * (share + 1) / job.shares * 2 * L, columns)};
}

Index lanes_of(const Backend& backend) { return 4 << int(backend.instruction_set()); }

Index work_of(const QuaternionRows& shape, Index lanes) {
  return shape.rows * shape.groups * shape.inputs * shape.outputs * kPlanes / lanes / 2;
}

// Blocks of up to `most` rows that keep the threads equally busy. Few rows are not divided, since
// each block reads all of the other operand: the threads then share out the panels.
template <class Job>
void record_divided(Recorder& recorder, Job job, Index rows, Index most, Index columns) {
  constexpr Index kLeastRows = 2 * kMatrixTileRows;
  const Index lanes = lanes_of(*recorder.backend()), panels = ceil_div(columns, 2 * lanes);
  const Index tasks = ceil_div(cpu_threads(), job.shape.groups),
              least = panels < tasks ? 2 : kLeastRows;
  job.blocks = max(min(round_up(ceil_div(rows, most), tasks), rows / least), ceil_div(rows, most));
  job.shares = min(ceil_div(tasks, job.blocks), panels);
  recorder.add(job,
               {task_for<Job>(recorder.backend()->instruction_set()),
                job.shape.groups * job.blocks * job.shares, work_of(job.shape, lanes)},
               {});
}

}  // namespace

template <int L>
CAFFE_INLINE void loop(const PackPlanesJob& job, Index begin, Index end) {
  const Index panels = ceil_div(job.columns, 2 * L);
  for (Index unit = begin; unit < end; ++unit) {
    const Index group = unit / panels, first = unit % panels * 2 * L;
    const Index count = min(job.columns - first, 2 * L), width = round_up(count, L);
    const float* const from =
        job.weights + 4 * group * job.terms * job.columns + first * job.column_stride;
    const Index plane = odd_lines(job.terms * 2 * L);
    for (Index k = 0; k < job.terms; ++k) {
      pack_row<L, Factor::kLeft>(from + k * job.term_stride, job.column_stride, count,
                                 job.conjugates, job.packed + unit * kPlanes * plane + k * width,
                                 plane);
    }
  }
}

template <int L>
CAFFE_INLINE void loop(const PlaneProductJob& job, Index begin, Index end) {
  const QuaternionRows& shape = job.shape;
  const Index stride = odd_lines(shape.inputs), panel_plane = odd_lines(shape.inputs * 2 * L);
  for (Index unit = begin; unit < end; ++unit) {
    const Share own = share_of<L>(job, unit, shape.rows, shape.outputs);
    const Index plane = odd_lines(own.rows * stride);
    float* const mixed = thread_scratch(kPlanes * (plane + own.rows * 2 * L));
    float* const sums = mixed + kPlanes * plane;
    const auto place = [&](Index row) {
      return 4 * ((own.first_row + row) * shape.groups + own.group);
    };
    for (Index row = 0; row < own.rows; ++row) {
      pack_row<L, Factor::kRight>(job.from + place(row) * shape.inputs, 4, shape.inputs, false,
                                  mixed + row * stride, plane);
    }
    each_panel<L>(
        own.first_column, own.end_column, [&]<int Vectors>(Index column) CAFFE_INLINE_LAMBDA {
          constexpr int kWidth = L * Vectors;
          const Index panel = own.group * ceil_div(shape.outputs, 2 * L) + column / (2 * L);
          multiply_planes<L, Vectors>({mixed, own.rows, shape.inputs, stride, 1,
                                       job.packed + panel * kPlanes * panel_plane},
                                      plane, panel_plane, sums);
          const float* const bias =
              job.bias ? job.bias + 4 * (own.group * shape.outputs + column) : nullptr;
          for (Index row = 0; row < own.rows; ++row) {
            store_row<L>(sums + row * kPlanes * kWidth, kWidth, min(shape.outputs - column, kWidth),
                         bias, job.to + place(row) * shape.outputs + 4 * column);
          }
        });
  }
}

template <int L>
CAFFE_INLINE void loop(const PlaneGradientJob& job, Index begin, Index end) {
  constexpr Index kMostTerms = 96;
  const QuaternionRows& shape = job.shape;
  const Index run = ceil_div(shape.rows, ceil_div(shape.rows, kMostTerms));
  for (Index unit = begin; unit < end; ++unit) {
    const Share own = share_of<L>(job, unit, shape.outputs, shape.inputs);
    const Index stride = odd_lines(own.rows), plane = odd_lines(run * stride);
    const Index panel_plane = odd_lines(run * 2 * L);
    float* const mixed = thread_scratch(kPlanes * (plane + panel_plane + own.rows * 2 * L));
    float *const panel = mixed + kPlanes * plane, *const sums = panel + kPlanes * panel_plane;
    for (Index first = 0; first < shape.rows; first += run) {
      const Index terms = min(shape.rows - first, run);
      const auto place = [&](Index k) { return 4 * ((first + k) * shape.groups + own.group); };
      for (Index k = 0; k < terms; ++k) {
        pack_row<L, Factor::kLeft>(
            job.output_gradient + place(k) * shape.outputs + 4 * own.first_row, 4, own.rows, false,
            mixed + k * stride, plane);
      }
      each_panel<L>(
          own.first_column, own.end_column, [&]<int Vectors>(Index column) CAFFE_INLINE_LAMBDA {
            constexpr int kWidth = L * Vectors;
            const Index count = min(shape.inputs - column, kWidth);
            for (Index k = 0; k < terms; ++k) {
              pack_row<L, Factor::kRight>(job.input + place(k) * shape.inputs + 4 * column, 4,
                                          count, true, panel + k * kWidth, panel_plane);
            }
            multiply_planes<L, Vectors>({mixed, own.rows, terms, 1, stride, panel}, plane,
                                        panel_plane, sums);
            for (Index row = 0; row < own.rows; ++row) {
              float* const to =
                  job.gradient.data +
                  4 * ((own.group * shape.outputs + own.first_row + row) * shape.inputs + column);
              store_row<L>(sums + row * kPlanes * kWidth, kWidth, count,
                           first == 0 && job.gradient.overwrite ? nullptr : to, to);
            }
          });
    }
  }
}

bool suits_planes(const Backend& backend, const QuaternionRows& shape) {
  return !backend.is_gpu() && backend.instruction_set() != InstructionSet::kBaseline &&
         shape.rows > 0 && min(shape.inputs, shape.outputs) >= 2 * lanes_of(backend);
}

void record_plane_product(Recorder& recorder, QuaternionRows shape, bool transposed,
                          const float* from, const float* weights, const float* bias, float* to) {
  const Index row = 4 * shape.inputs, width = 2 * lanes_of(*recorder.backend());
  if (transposed) std::swap(shape.inputs, shape.outputs);
  const std::string key = text(weights, " planes ", transposed, ' ', shape.groups, ' ', row);
  const float* const packed = recorder.once(key, [&] {
    const Index panels = shape.groups * ceil_div(shape.outputs, width);
    const Index floats = panels * kPlanes * odd_lines(shape.inputs * width);
    float* const made = recorder.scratch(floats);
    recorder.add(PackPlanesJob{shape.inputs, shape.outputs, transposed ? row : 4,
                               transposed ? 4 : row, transposed, weights, made},
                 {task_for<PackPlanesJob>(recorder.backend()->instruction_set()), panels, floats},
                 {});
    return made;
  });
  // A block's planes stay in the second-level cache.
  constexpr Index kBlockQuaternions = 6 << 10;
  const Index most = std::clamp(kBlockQuaternions / shape.inputs, Index(18), Index(48));
  record_divided(recorder, PlaneProductJob{shape, 1, 1, from, packed, bias, to}, shape.rows, most,
                 shape.outputs);
}

void record_plane_weight_gradient(Recorder& recorder, const QuaternionRows& shape,
                                  const float* input, const float* output_gradient,
                                  Accumulator gradient) {
  constexpr Index kMostOutputs = 72;
  record_divided(recorder, PlaneGradientJob{shape, 1, 1, input, output_gradient, gradient},
                 shape.outputs, kMostOutputs, shape.inputs);
}

}  // namespace caffe::cpu
