#include "caffe/layer.hpp"

namespace caffe {

// For each pair, its loss and the factor by which the pair's difference gives its gradient.
struct Contrast {
  CAFFE_KERNEL;
  Index length;
  float margin;
  bool squares_distance;
  const float *a, *b, *similar;
  float *losses, *factors;

  template <class Team>
  CAFFE_INLINE void operator()(Index pair, Team team) const {
    float squares = 0;
    for (Index i = pair * length + team.rank; i < (pair + 1) * length; i += team.size) {
      squares += (a[i] - b[i]) * (a[i] - b[i]);
    }
    squares = team.sum(squares);
    if (team.rank != 0) return;
    const float distance = sqrtf(squares),
                shortfall = max(margin - (squares_distance ? squares : distance), 0.f);
    const bool same = int(similar[pair]) != 0;
    losses[pair] = same ? squares : squares_distance ? shortfall : shortfall * shortfall;
    // Caffe's guard against a distance of zero.
    factors[pair] = same               ? 1
                    : squares_distance ? -float(shortfall > 0)
                                       : -shortfall / (distance + 1e-4f);
  }
};

struct ContrastGradient {
  CAFFE_KERNEL;
  Index length;
  const float *own, *other, *factors, *loss_weight;
  float scale;
  float* to;

  CAFFE_INLINE void operator()(Index, Index pair, Index i) const {
    const Index at = pair * length + i;
    to[at] = (own[at] - other[at]) * (factors[pair] * *loss_weight * scale);
  }
};

#ifndef CAFFE_DEVICE_CODE

class ContrastiveLossLayer : public Layer {
 public:
  LayerTraits traits() const override {
    return {.bottoms = {3, 3}, .loss = true, .differentiable_bottoms = 2};
  }
  OperatorTraits operator_traits() const override { return {.workspace = pairs_}; }

  void reshape(const Blobs& bottom, const Blobs& top) override {
    require_same_items(*bottom[0], *bottom[1]);
    pairs_ = bottom[0]->shape().size_or_one(0);
    length_ = bottom[0]->shape().count(1);
    require(bottom[2]->count() == pairs_, pairs_, " pairs need as many labels, not ",
            bottom[2]->shape());
    top[0]->reshape({});
  }

  void forward(Recorder& recorder, const Ports& ports) const override {
    const Params& own = params().message("contrastive_loss_param");
    float* const losses = recorder.scratch(pairs_);
    recorder.map(
        pairs_,
        Contrast{length_, own.real("margin"), own.flag("legacy_version"), ports.bottom[0].data,
                 ports.bottom[1].data, ports.bottom[2].data, losses, ports.workspace},
        length_);
    recorder.sum(pairs_, Load{losses}, StoreScaled{ports.top[0].data, 0.5f / float(pairs_)});
  }

  void backward(Recorder& recorder, const Ports& ports) const override {
    for (int i = 0; i < 2; ++i) {
      const Port& own = ports.bottom[i];
      if (!own.wants_gradient) continue;
      recorder.map(Extent{1, pairs_, length_},
                   ContrastGradient{length_, own.data, ports.bottom[1 - i].data, ports.workspace,
                                    ports.top[0].diff, 1 / float(pairs_), own.diff});
    }
  }

 private:
  Index pairs_ = 0, length_ = 0;
};

REGISTER_LAYER_CLASS(ContrastiveLoss);

#endif

}  // namespace caffe
