#include "ops/blocks.hpp"

#include "caffe/kernel/loops.hpp"

namespace caffe {

// For any strides. Their memory is reached one float at a time, so it needs no alignment.
template <class Theirs, class Ours>
struct MovePixels {
  CAFFE_KERNEL;
  Blocks<Theirs> theirs;
  Tensor<Ours> ours;

  template <int L>
  CAFFE_INLINE void at(Index item, Index pixel, Index, Index c) const {
    move<L>(item, pixel, c, theirs.r);
  }

 private:
  CAFFE_INLINE Theirs& element(Index item, Index pixel, Index c) const {
    return theirs.channel(item, c)[pixel * theirs.pixel_stride];
  }

  template <int L>
  CAFFE_INLINE void move(Index item, Index pixel, Index c, const float*) const {
    Pack<L> values{};
    CAFFE_UNROLL
    for (int i = 0; i < L; ++i) {
      if (c + i < ours.channels) values.lanes[i] = theirs.sign(i) * element(item, pixel, c + i);
    }
    ours.store(item, pixel, c, values);
  }

  template <int L>
  CAFFE_INLINE void move(Index item, Index pixel, Index c, float*) const {
    const Pack<L> values = ours.template load<L>(item, pixel, c);
    CAFFE_UNROLL
    for (int i = 0; i < L; ++i) {
      if (c + i < ours.channels) element(item, pixel, c + i) = theirs.sign(i) * values.lanes[i];
    }
  }
};

}  // namespace caffe

#ifndef CAFFE_DEVICE_CODE

#include "caffe/recorder.hpp"

namespace caffe {
namespace {

CAFFE_INLINE void move_one(const float* theirs, float* ours, float sign) { *ours = sign * *theirs; }
CAFFE_INLINE void move_one(float* theirs, const float* ours, float sign) { *theirs = sign * *ours; }

// For a CPU, where both sides have each channel's pixels in a row.
template <class Theirs, class Ours>
struct MoveRuns {
  Blocks<Theirs> theirs;
  Tensor<Ours> ours;
  Index pixels;

  CAFFE_INLINE void operator()(Index, Index item, Index c) const {
    Theirs* const a = theirs.channel(item, c);
    Ours* const b = ours.data + ours.offset(item, 0, c);
    const float sign = theirs.sign(c);
    if (pixels < 4) {
      for (Index p = 0; p < pixels; ++p) move_one(a + p, b + p, sign);
      return;
    }
    // The last quad overlaps the one before, which a window's few taps cannot afford to loop over.
    for (Index next = 0; next < pixels; next += 4) {
      const Index p = min(next, pixels - 4);
      if constexpr (std::is_const_v<Theirs>) {
        (Quad::load(a + p) * sign).store(b + p);
      } else {
        (Quad::load(b + p) * sign).store(a + p);
      }
    }
  }
};

// For a CPU, between their planes and our channels-last pixels, by transposing squares.
template <class Theirs, class Ours>
struct MoveSquares {
  static constexpr Index kPixels = 64;  // in a call, and the last takes what is left over too
  Blocks<Theirs> theirs;
  Tensor<Ours> ours;
  Index pixels;

  template <int L>
  CAFFE_INLINE void at(Index item, Index run, Index, Index c) const {
    const Index begin = run * kPixels,
                end = begin + 2 * kPixels > pixels ? pixels : begin + kPixels;
    if constexpr (L > 4) {
      if (pixels < L) return each_pack<4>(L, [&]<int>(Index i) { at<4>(item, run, 0, c + i); });
    }
    Ours* const first = ours.data + ours.offset(item, 0, c);
    if (c + L > ours.channels) {
      for (Index i = 0; c + i < ours.channels; ++i) {
        Theirs* const plane = theirs.channel(item, c + i);
        for (Index p = begin; p < end; ++p)
          move_one(plane + p, first + p * ours.pixel_stride + i, 1);
      }
      return;
    }
    Array<Theirs*, L> planes;
    CAFFE_UNROLL
    for (int i = 0; i < L; ++i) planes[i] = theirs.channel(item, c + i);
    for (Index next = begin; next < end; next += L) {
      const Index p = min(next, end - L);
      const auto pixel = [&](int i) { return first + (p + i) * ours.pixel_stride; };
      const auto plane = [&](int i) { return planes[i] + p; };
      if constexpr (std::is_const_v<Theirs>) {
        move<L>(plane, pixel);
      } else {
        move<L>(pixel, plane);
      }
    }
  }

  template <int L>
  static CAFFE_INLINE void move(auto from, auto to) {
    Array<Pack<L>, L> square;
    CAFFE_UNROLL
    for (int i = 0; i < L; ++i) square[i] = Pack<L>::load(from(i));
    transpose(square);
    CAFFE_UNROLL
    for (int i = 0; i < L; ++i) square[i].store(to(i));
  }
};

constexpr int odd_lane(int lane) { return 2 * lane + 1; }

// For a CPU, where both sides are channels-last. The loop's channels count quaternions.
template <class Theirs, class Ours>
struct MoveQuaternions {
  Blocks<Theirs> theirs;
  Tensor<Ours> ours;
  Index pixels, run;  // of all items, and in a call

  template <int L>
  CAFFE_INLINE void at(Index, Index number, Index, Index q) const {
    const Index count = ours.channels / 4, end = min((number + 1) * run, pixels);
    for (Index pixel = number * run; pixel < end; ++pixel) {
      const Index offset = pixel * theirs.pixel_stride;
      Ours* const first = ours.data + pixel * ours.pixel_stride;
      if (count >= L) {  // the last pack overlaps the one before
        move<L>(offset + min(q, count - L), first + 4 * min(q, count - L));
        continue;
      }
      for (Index n = 0; n < count; ++n) {
        move_one(theirs.r + offset + n, first + 4 * n, 1);
        move_one(theirs.i + offset + n, first + 4 * n + 1, theirs.vector_sign);
        move_one(theirs.j + offset + n, first + 4 * n + 2, theirs.vector_sign);
        move_one(theirs.k + offset + n, first + 4 * n + 3, theirs.vector_sign);
      }
    }
  }

  template <int L>
  CAFFE_INLINE void move(Index offset, Ours* first) const {
    Theirs* const blocks[] = {theirs.r + offset, theirs.i + offset, theirs.j + offset,
                              theirs.k + offset};
    Array<Pack<L>, 4> p;
    if constexpr (std::is_const_v<Theirs>) {
      CAFFE_UNROLL
      for (int c = 0; c < 4; ++c) p[c] = Pack<L>::load(blocks[c]) * theirs.sign(c);
      p = zipped(zipped(p));
      CAFFE_UNROLL
      for (int c = 0; c < 4; ++c) p[c].store(first + c * L);
    } else {
      CAFFE_UNROLL
      for (int c = 0; c < 4; ++c) p[c] = Pack<L>::load(first + c * L);
      p = unzipped(unzipped(p));
      CAFFE_UNROLL
      for (int c = 0; c < 4; ++c) (p[c] * theirs.sign(c)).store(blocks[c]);
    }
  }

  template <int L>
  static CAFFE_INLINE Array<Pack<L>, 4> zipped(const Array<Pack<L>, 4>& p) {
    return {shuffle<zipped_lane<L, 0>>(p[0], p[2]), shuffle<zipped_lane<L, 1>>(p[0], p[2]),
            shuffle<zipped_lane<L, 0>>(p[1], p[3]), shuffle<zipped_lane<L, 1>>(p[1], p[3])};
  }

  template <int L>
  static CAFFE_INLINE Array<Pack<L>, 4> unzipped(const Array<Pack<L>, 4>& p) {
    return {shuffle<even_lane>(p[0], p[1]), shuffle<even_lane>(p[2], p[3]),
            shuffle<odd_lane>(p[0], p[1]), shuffle<odd_lane>(p[2], p[3])};
  }
};

template <class Theirs, class Ours>
void record(Recorder& recorder, Index items, Index pixels, Blocks<Theirs> theirs,
            Tensor<Ours> ours) {
  const Index channels = ours.channels;
  if (items * pixels * channels == 0) return;
  const bool on_cpu = !recorder.backend()->is_gpu();
  const bool they_have_planes = theirs.pixel_stride == 1 && pixels > 1;
  const bool both_channels_last = theirs.number_stride == 1 && ours.channel_stride == 1;
  // A GPU's neighbouring threads follow their side, of which each takes single floats.
  const Tensor<float> order{.channel_stride = theirs.number_stride};
  const bool is_one_quaternion =
      theirs.components == 4 && theirs.pixel_stride == 4 && channels == 4;
  if (on_cpu && both_channels_last && ours.pixel_stride == channels &&
      (theirs.components == 1 || is_one_quaternion)) {
    if constexpr (std::is_const_v<Theirs>) {
      recorder.copy(items * pixels * channels, theirs.r, ours.data);
    } else {
      recorder.copy(items * pixels * channels, ours.data, theirs.r);
    }
  } else if (on_cpu && they_have_planes && ours.pixel_stride == 1) {
    recorder.map(Extent{1, items, channels}, MoveRuns<Theirs, Ours>{theirs, ours, pixels}, 1,
                 4 + pixels / 2);
  } else if (on_cpu && they_have_planes && pixels >= 4 && theirs.vector_sign == 1) {
    using Move = MoveSquares<Theirs, Ours>;
    recorder.map_channels({items, max(pixels / Move::kPixels, 1), 1, channels}, order,
                          Move{theirs, ours, pixels}, min(pixels, Move::kPixels) / 2);
  } else if (on_cpu && theirs.components == 4 && both_channels_last) {
    const Index run = ceil_div(1024, channels);
    recorder.map_channels({1, ceil_div(items * pixels, run), 1, channels / 4}, order,
                          MoveQuaternions<Theirs, Ours>{theirs, ours, items * pixels, run},
                          2 * run);
  } else {
    recorder.map_channels({items, pixels, 1, channels}, order,
                          MovePixels<Theirs, Ours>{theirs, ours}, 2);
  }
}

}  // namespace

void move_blocks(Recorder& recorder, Index items, Index pixels, Blocks<const float> theirs,
                 Tensor<float> ours) {
  record(recorder, items, pixels, theirs, ours);
}

void move_blocks(Recorder& recorder, Index items, Index pixels, Blocks<float> theirs, Input ours) {
  record(recorder, items, pixels, theirs, ours);
}

}  // namespace caffe

#endif
