#include "caffe/layer.hpp"
#include "layers/rows.hpp"

namespace caffe {

struct SquaredErrorOfChunk {
  CAFFE_KERNEL;
  static constexpr Index kChunk = 1024;
  Index length;
  const float *a, *b;
  float* totals;

  template <class Team>
  CAFFE_INLINE void operator()(Index, Index item, Index chunk, Team team) const {
    const Index first = item * length + chunk * kChunk;
    const float total = row_sum(team, min(length - chunk * kChunk, kChunk), [&](Index i) {
      const float error = a[first + i] - b[first + i];
      return error * error;
    });
    if (team.rank == 0) totals[item * ceil_div(length, kChunk) + chunk] = total;
  }
};

// A perfect image counts as 100 dB, so that it leaves a mean finite.
struct DecibelsOfItem {
  CAFFE_KERNEL;
  Index chunks;
  float scale;
  const float* totals;
  float* decibels;

  template <class Team>
  CAFFE_INLINE void operator()(Index item, Team team) const {
    const float total = row_sum(team, chunks, [&](Index i) { return totals[item * chunks + i]; });
    if (team.rank == 0) decibels[item] = -4.34294482f * logf(max(total * scale, 1e-10f));
  }
};

#ifndef CAFFE_DEVICE_CODE

// The mean of the items' own ratios, so that a mean over batches is that of the whole set.
class PSNRLayer : public Layer {
 public:
  LayerTraits traits() const override { return {.bottoms = {2, 2}, .differentiable_bottoms = 0}; }

  void reshape(const Blobs& bottom, const Blobs& top) override {
    require(peak() > 0, "peak must be positive, not ", peak());
    require_same_items(*bottom[0], *bottom[1]);
    require(bottom[0]->shape().count(1) > 0, "the items of a bottom of shape ", bottom[0]->shape(),
            " are empty");
    top[0]->reshape({});
  }

  void forward(Recorder& recorder, const Ports& ports) const override {
    const Port &a = ports.bottom[0], &b = ports.bottom[1];
    const Index items = a.shape.size_or_one(0), length = a.shape.count(1);
    const Index chunks = ceil_div(length, SquaredErrorOfChunk::kChunk);
    float* const totals = recorder.scratch(items * chunks);
    float* const decibels = recorder.scratch(items);
    recorder.map(Extent{1, items, chunks}, SquaredErrorOfChunk{length, a.data, b.data, totals},
                 ceil_div(length, chunks));
    recorder.map(items,
                 DecibelsOfItem{chunks, 1 / (float(length) * peak() * peak()), totals, decibels},
                 chunks);
    recorder.sum(items, Load{decibels}, StoreScaled{ports.top[0].data, 1 / float(max(items, 1))});
  }

 private:
  float peak() const { return params().message("psnr_param").real("peak"); }
};

REGISTER_LAYER_CLASS(PSNR);

#endif

}  // namespace caffe
