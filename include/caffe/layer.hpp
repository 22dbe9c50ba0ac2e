// What a layer's file includes. NVRTC reads that file too, for its functors, so the layer class
// goes inside #ifndef CAFFE_DEVICE_CODE.
#pragma once

#include "caffe/kernel/fault.hpp"
#include "caffe/kernel/loops.hpp"
#include "caffe/kernel/random.hpp"

#ifndef CAFFE_DEVICE_CODE

#include "caffe/blob.hpp"
#include "caffe/error.hpp"
#include "caffe/operator.hpp"
#include "caffe/params.hpp"
#include "caffe/records.hpp"

namespace caffe {

enum class Phase { kTrain, kTest };

class Layer;

// The part of a layer that is written in Python, which also runs its passes.
struct HostHooks {
  std::function<void(Layer&, const Blobs& bottom, const Blobs& top)> setup;
  std::function<void()> reshape;
};

// One layer of a net description.
struct LayerSpec {
  Params params;      // a LayerParameter
  std::string place;  // the file, line and layer, for errors
  std::shared_ptr<const Records> records = {};
  std::vector<float> file_values = {};  // from a file that the layer names, such as a mean image
  HostHooks host = {};
  Index passes_at_once = 1;  // the solver's iter_size
};

struct Arity {
  static constexpr int kAny = 1 << 30;
  int least = 1, most = 1;
};

struct LayerTraits {
  Arity bottoms = {}, tops = {};
  bool in_place = false;  // a top may be its bottom
  bool loss = false;      // the first top has loss weight 1 by default
  // Bottoms from this one on, such as labels, have no gradient.
  int differentiable_bottoms = Arity::kAny;
  bool learns = true;  // false if the layer updates its blobs itself
  int statistics = 0;  // how many of the last blobs it updates itself, if only some
};

// What holds for every layer of a type, whatever its settings. Python's tools go by these.
struct TypeTraits {
  bool keeps_positions = false;  // a pixel of the top stands where that of the first bottom does
  bool keeps_channel_order = false;  // it treats each channel, or each quaternion, on its own
  bool shares_data = false;          // its tops are the first bottom's data under other names
};

inline constexpr TypeTraits kElementwise{.keeps_positions = true, .keeps_channel_order = true};

class Layer : public Operator, public std::enable_shared_from_this<Layer> {
 public:
  virtual LayerTraits traits() const { return {}; }
  virtual TypeTraits type_traits() const { return {}; }

  // Called once, before the first reshape: reads the parameters and creates the weights.
  virtual void setup(const Blobs& /*bottom*/, const Blobs& /*top*/) {}

  // Shapes the tops, again whenever a bottom's shape changes.
  virtual void reshape(const Blobs& bottom, const Blobs& top) = 0;

  // What the plan runs. A layer overrides forward and backward, or returns one of the operators
  // in caffe/ops, which the plan knows how to fuse. A plan keeps it through later reshapes, so by
  // default it is a copy of the layer.
  virtual OperatorPtr lower() const { return copy_(*this); }

  // Prepares at least `least` forward passes, and returns how many can run without another call.
  virtual Index prepare(Index /*least*/) { return Shape::kMaxCount; }

  // Whether the next forward pass needs other shapes than the last reshape gave.
  virtual bool needs_reshape() { return false; }

  const std::string& name() const { return params().string("name"); }
  const std::string& type() const { return params().string("type"); }
  const LayerSpec& spec() const { return *spec_; }
  const Params& params() const { return spec_->params; }
  Phase phase() const { return phase_; }
  const Blobs& blobs() const { return blobs_; }

  // Null unless the layer has called create_cursor.
  const BufferPtr& cursor() const { return cursor_; }
  // Anything else that one forward pass leaves for the next.
  virtual std::vector<BufferPtr> state() const { return {}; }
  // The buffers that `prepare` fills.
  virtual std::vector<BufferPtr> read_ahead() const { return {}; }

  Blob& add_blob(const Shape& shape);

 protected:
  // A new stream each time, determined by the net's seed.
  Random draw_random() { return random_.fork(draws_++); }
  void create_cursor();

 private:
  friend std::shared_ptr<Layer> create_layer(LayerSpec spec, Phase phase, Random random);
  template <class Type>
  friend std::shared_ptr<Layer> make_layer();

  OperatorPtr (*copy_)(const Layer&) = nullptr;
  std::shared_ptr<const LayerSpec> spec_;
  Phase phase_ = Phase::kTest;
  Random random_{};
  UInt64 draws_ = 0;
  Blobs blobs_;
  BufferPtr cursor_;
};

using LayerPtr = std::shared_ptr<Layer>;

template <class Type>
LayerPtr make_layer() {
  const LayerPtr layer = std::make_shared<Type>();
  layer->copy_ = [](const Layer& original) -> OperatorPtr {
    if constexpr (std::is_copy_constructible_v<Type>) {
      return std::make_shared<Type>(static_cast<const Type&>(original));
    } else {
      return original.shared_from_this();
    }
  };
  return layer;
}

bool register_layer(const std::string& type, LayerPtr (*create)());
std::vector<std::string> layer_types();
TypeTraits traits_of_type(const std::string& type);
LayerPtr create_layer(LayerSpec spec, Phase phase, Random random);

// Registers class NameLayer as type "Name".
#define REGISTER_LAYER_CLASS(name)                       \
  [[maybe_unused]] static const bool name##_registered = \
      ::caffe::register_layer(#name, ::caffe::make_layer<name##Layer>)

}  // namespace caffe

#endif
