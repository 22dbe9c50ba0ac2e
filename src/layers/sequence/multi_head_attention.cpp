#include "caffe/kernel/matrices.hpp"
#include "layers/rows.hpp"
#include "layers/sequence/batch.hpp"

namespace caffe {

// Which keys a query attends to.
struct VisibleKeys {
  SequenceLengths lengths;
  bool causal;
  Matrices<const float> mask;  // may have no data

  // No later one is visible.
  CAFFE_INLINE Index count(Index item, Index query) const {
    return causal ? min(lengths[item], query + 1) : lengths[item];
  }
};

// A softmax in place. A query that sees no key gets weights of zero.
struct WeighKeys {
  CAFFE_KERNEL;
  // Smaller powers count as zero, so that no product of them is denormal.
  static constexpr float kLeastExponent = -60;
  VisibleKeys visible;
  Matrices<float> scores;

  template <class Team>
  CAFFE_INLINE void operator()(Index item, Index head, Index query, Team team) const {
    float* const row = scores.at(item, head, query);
    const Index count = visible.count(item, query);
    if (visible.mask.data) {
      const float* const mask = visible.mask.at(item, head, query);
      for (Index k = team.rank; k < count; k += team.size) {
        const float score = row[k];
        row[k] = mask[k] != 0 ? score : kLowestFloat;
      }
    }
    const float largest = row_max(team, count, [&](Index k) { return row[k]; });
    const float origin = largest == kLowestFloat ? 0 : largest;
    for (Index k = team.rank; k < count; k += team.size) {
      const float exponent = row[k] - origin, power = expf(max(exponent, kLeastExponent));
      row[k] = power * (exponent < kLeastExponent ? 0.f : 1.f);
    }
    const float scale = 1 / max(row_sum(team, count, [&](Index k) { return row[k]; }), 1.f);
    for (Index k = team.rank; k < count; k += team.size) row[k] *= scale;
    for (Index k = count + team.rank; k < visible.lengths.steps; k += team.size) row[k] = 0;
  }
};

// From the gradient of the weights to that of the scores, in place.
struct WeighKeysGradient {
  CAFFE_KERNEL;
  Index keys;
  const float* weights;
  float* gradient;

  template <class Team>
  CAFFE_INLINE void operator()(Index query, Team team) const {
    const float* const own = weights + query * keys;
    float* const row = gradient + query * keys;
    const float mean = row_sum(team, keys, [&](Index k) { return own[k] * row[k]; });
    for (Index k = team.rank; k < keys; k += team.size) row[k] = own[k] * (row[k] - mean);
  }
};

}  // namespace caffe

#ifndef CAFFE_DEVICE_CODE

#include "caffe/filler.hpp"
#include "caffe/ops/convolve.hpp"
#include "caffe/ops/multiply.hpp"
#include "layers/quaternion/phm.hpp"
#include "ops/quaternion_dense.hpp"

namespace caffe {

// The bottoms are the input, perhaps a memory to attend to in its place, and then perhaps lengths
// and a mask. The blobs are those of the projections: of the input, of any memory, and of the
// result. The last sequence gives the keys and the values, side by side after any queries.
class MultiHeadAttentionLayer : public Layer {
 public:
  LayerTraits traits() const override {
    return {.bottoms = {1, 4}, .tops = {1, 2}, .differentiable_bottoms = sequences_};
  }

  // Each projection has a workspace for its result, or the last for its input, and one of its own.
  OperatorTraits operator_traits() const override {
    OperatorTraits traits{.workspace = score_rows() * keys_.steps};
    for (const Projection& projection : projections_) {
      traits.more_workspaces.push_back(projection.floats);
      traits.more_workspaces.push_back(projection.product->operator_traits().workspace);
    }
    return traits;
  }

  void setup(const Blobs& bottom, const Blobs&) override {
    sequences_ = bottom.size() > 1 && bottom[1]->shape().axes() == 3 ? 2 : 1;
    read_shapes(bottom);
    heads_ = own().integer("heads");
    require(heads_ > 0 && queries_.channels % heads_ == 0, "heads = ", heads_,
            " must divide the bottom's ", queries_.channels, " channels");
    require(kind() == "PHM" || !params().has("phm_param"), "phm_param needs projection: PHM");
    require_only_rule(*this, "multi_head_attention_param");
    for (int i = 0; i < sequences_ && kind() == "QUATERNION"; ++i)
      require_quaternion_channels(bottom[i]->shape(), 2);
    for (int i = 0; i <= sequences_; ++i) add_projection(outputs(i), source(i).channels);
    widths_ = {queries_.channels, keys_.channels};
  }

  void reshape(const Blobs& bottom, const Blobs& top) override {
    read_shapes(bottom);
    for (int i = 0; i < sequences_; ++i) {
      require(source(i).channels == widths_[i], "a bottom of shape ", bottom[i]->shape(),
              " does not have the layer's ", widths_[i], " channels on its last axis");
    }
    require(keys_.items == queries_.items, "the input has ", queries_.items,
            " items, but the memory has ", keys_.items);
    lengths_ = mask_ = 0;
    for (int i = sequences_; i < std::ssize(bottom); ++i) read_limit(i, bottom[i]->shape());

    projections_.clear();
    for (int i = 0; i <= sequences_; ++i)
      projections_.push_back({product(i), source(i).rows() * outputs(i)});
    top[0]->reshape(bottom[0]->shape());
    if (top.size() > 1) top[1]->reshape({queries_.items, heads_, queries_.steps, keys_.steps});
  }

  void forward(Recorder& recorder, const Ports& ports) const override {
    const SequenceLengths lengths{lengths_ ? ports.bottom[lengths_].data : nullptr, keys_.steps};
    check_lengths(recorder, keys_.items, lengths);
    for (int i = 0; i < sequences_; ++i)
      projections_[i].product->forward(recorder, ports_of(ports, i, nullptr));

    const BatchedProduct scoring = scores(recorder, ports);
    multiply(recorder, scoring);
    recorder.map(Extent{queries_.items, heads_, queries_.steps},
                 WeighKeys{{lengths, own().flag("causal"), mask(ports)}, scoring.c}, keys_.steps,
                 4 * keys_.steps);
    multiply(recorder, mixture(recorder, ports));
    projections_.back().product->forward(recorder, ports_of(ports, sequences_, nullptr));
    if (ports.top.size() > 1) {
      copy_matrices(recorder, {queries_.items, heads_, queries_.steps, keys_.steps},
                    scoring.c.readonly(),
                    stacked(ports.top[1].data, heads_, queries_.steps, keys_.steps));
    }
  }

  void backward(Recorder& recorder, const Ports& ports) const override {
    std::vector<float*> gradients;
    for (const Projection& projection : projections_)
      gradients.push_back(recorder.scratch(projection.floats));
    projections_.back().product->backward(recorder, ports_of(ports, sequences_, gradients.back()));

    const auto gradient = [&](Part part) { return split(part, gradients[holder(part)]); };
    const Matrices<float> of_scores =
        by_key(recorder, recorder.scratch(score_rows() * keys_.steps));
    multiply_back(recorder, mixture(recorder, ports), gradient(kMixed).readonly(), of_scores,
                  gradient(kValues));
    recorder.map(score_rows(), WeighKeysGradient{keys_.steps, ports.workspace, of_scores.data},
                 keys_.steps);
    multiply_back(recorder, scores(recorder, ports), of_scores.readonly(), gradient(kQueries),
                  gradient(kKeys).transposed());
    for (int i = 0; i < sequences_; ++i)
      projections_[i].product->backward(recorder, ports_of(ports, i, gradients[i]));
  }

 private:
  enum Part { kQueries, kKeys, kValues, kMixed };

  struct Projection {
    OperatorPtr product;
    Index floats;
  };

  const Params& own() const { return params().message("multi_head_attention_param"); }
  const std::string& kind() const { return own().string("projection"); }
  Index head_width() const { return queries_.channels / heads_; }
  Index score_rows() const { return queries_.rows() * heads_; }

  const SequenceBatch& source(int projection) const {
    return projection == sequences_ - 1 ? keys_ : queries_;
  }
  Index outputs(int projection) const {
    return queries_.channels * (projection == sequences_ - 1 ? 4 - sequences_ : 1);
  }
  int holder(Part part) const {
    return part == kQueries ? 0 : part == kMixed ? sequences_ : sequences_ - 1;
  }

  void read_shapes(const Blobs& bottom) {
    queries_ = sequences_in(bottom[0]->shape(), own().flag("time_first"));
    keys_ = sequences_in(bottom[sequences_ - 1]->shape(), queries_.time_first);
  }

  // For a single key, a mask says the same as lengths.
  void read_limit(int bottom, const Shape& shape) {
    const Shape of_keys{keys_.items, keys_.steps};
    if (shape.count(1) == 1 && shape.axes() < 3 && !lengths_ && (shape != of_keys || mask_)) {
      lengths_ = bottom;
      return require_lengths(shape, keys_);
    }
    const Shape of_pairs{keys_.items, heads_, queries_.steps, keys_.steps};
    bool fits = shape.axes() == 4 && shape[3] == keys_.steps;
    for (int a = 0; fits && a < 3; ++a) fits = shape[a] == 1 || shape[a] == of_pairs[a];
    require(fits || shape == of_keys, "bottom ", bottom, ", of shape ", shape,
            ", is neither a length for each item nor a mask. That has shape ", of_keys, " or ",
            of_pairs, ", where any of the first three sizes may be 1");
    require(!mask_, "there can be only one mask");
    mask_ = bottom;
  }

  Matrices<const float> mask(const Ports& ports) const {
    if (!mask_) return {};
    const Port& port = ports.bottom[mask_];
    const auto stride = [&](int a) {
      return a < port.shape.axes() - 1 && port.shape[a] > 1 ? port.shape.count(a + 1) : 0;
    };
    return {port.data, stride(0), stride(1), stride(2), 1};
  }

  void add_projection(Index outputs, Index inputs) {
    if (kind() == "PHM") {
      checked_phm_n(*this, queries_.channels, inputs);
      return add_phm_parameters(*this, own(), {outputs, inputs}, draw_random());
    }
    const bool is_real = kind() == "REAL";
    const Shape shape{is_real ? outputs : outputs / 4, inputs};
    Filler(own().message("weight_filler"), shape,
           {float(inputs) / 4, float(queries_.channels) / 4, 1}, is_real ? "xavier" : "qxavier")
        .fill(add_blob(shape), draw_random());
    if (own().flag("bias_term"))
      fill_or(add_blob({outputs}), own(), "bias_filler", 0, draw_random());
  }

  OperatorPtr product(int projection) const {
    const SequenceBatch& from = source(projection);
    if (kind() == "QUATERNION")
      return std::make_shared<QuaternionDense>(from.rows(), 1, from.channels, outputs(projection));
    const auto result =
        std::make_shared<Convolve>(dense(from.rows(), from.channels, outputs(projection)));
    if (kind() == "REAL") return result;
    return phm_form(result, blobs()[0]->shape()[0], {outputs(projection), from.channels});
  }

  // `gradient` is that of the projection's side within the layer.
  Ports ports_of(const Ports& ports, int projection, float* gradient) const {
    const Index each = std::ssize(ports.param) / (sequences_ + 1);
    const auto first = ports.param.begin() + projection * each;
    const Port inside{
        {projections_[projection].floats}, ports.more_workspaces[2 * projection], gradient, true};
    const bool is_last = projection == sequences_;
    return {{is_last ? inside : ports.bottom[projection]},
            {is_last ? ports.top[0] : inside},
            {first, first + each},
            ports.more_workspaces[2 * projection + 1]};
  }

  // A matrix of steps by channels for each item and head, within the values of the part's holder.
  Matrices<float> split(Part part, float* values) const {
    const SequenceBatch& batch = source(holder(part));
    const Index row = outputs(holder(part));
    const Index from_end = part == kKeys ? 2 : 1;
    return {values + (part == kQueries ? 0 : row - from_end * queries_.channels),
            batch.row(1, 0) * row, head_width(), batch.row(0, 1) * row, 1};
  }
  Matrices<float> saved(const Ports& ports, Part part) const {
    return split(part, ports.more_workspaces[2 * holder(part)]);
  }
  Matrices<float> by_key(const Recorder& recorder, float* values) const {
    return suited_to(recorder, values, queries_.items, heads_, queries_.steps, keys_.steps);
  }

  BatchedProduct scores(const Recorder& recorder, const Ports& ports) const {
    return {.outer = queries_.items,
            .inner = heads_,
            .rows = queries_.steps,
            .columns = keys_.steps,
            .terms = head_width(),
            .a = saved(ports, kQueries).readonly(),
            .b = saved(ports, kKeys).transposed().readonly(),
            .c = by_key(recorder, ports.workspace),
            .scale = 1 / sqrtf(float(head_width()))};
  }

  BatchedProduct mixture(const Recorder& recorder, const Ports& ports) const {
    return {.outer = queries_.items,
            .inner = heads_,
            .rows = queries_.steps,
            .columns = head_width(),
            .terms = keys_.steps,
            .a = by_key(recorder, ports.workspace).readonly(),
            .b = saved(ports, kValues).readonly(),
            .c = saved(ports, kMixed)};
  }

  SequenceBatch queries_{}, keys_{};
  Index heads_ = 1;
  Array<Index, 2> widths_{};
  int sequences_ = 1, lengths_ = 0, mask_ = 0;  // the last two are bottoms, unless they are 0
  std::vector<Projection> projections_;
};

REGISTER_LAYER_CLASS(MultiHeadAttention);

}  // namespace caffe

#endif
