#include "caffe/layer.hpp"

namespace caffe {

// Gives the same numbers another shape, and keeps track of what that does to quaternions.
class RegroupLayer : public Layer {
 public:
  OperatorTraits operator_traits() const override { return {.copies_data = true}; }

  void reshape(const Blobs& bottom, const Blobs& top) override {
    const Shape shape = new_shape(bottom[0]->shape());
    Meaning meaning = bottom[0]->meaning();
    const bool reshaped_before = !meaning.unflattened.empty();
    if (reshaped_before || meaning.split_by.empty()) {
      const Shape original = reshaped_before ? meaning.unflattened : bottom[0]->shape();
      const bool intact = shape.count(2) == original.count(2) && shape.size_or_one(1) % 4 == 0;
      meaning.unflattened = intact ? Shape{} : original;
      meaning.split_by = intact || !meaning.quaternions ? "" : name();
    }
    top[0]->reshape(shape, meaning);
  }

  void forward(Recorder& recorder, const Ports& ports) const override {
    recorder.copy(ports.top[0].count(), ports.bottom[0].data, ports.top[0].data);
  }

  void backward(Recorder& recorder, const Ports& ports) const override {
    if (!ports.bottom[0].wants_gradient) return;
    recorder.copy(ports.top[0].count(), ports.top[0].diff, ports.bottom[0].diff);
  }

 private:
  virtual Shape new_shape(const Shape& input) const = 0;
};

class FlattenLayer : public RegroupLayer {
  TypeTraits type_traits() const override {
    return {.keeps_channel_order = true, .shares_data = true};
  }
  Shape new_shape(const Shape& input) const override {
    const Params& flatten = params().message("flatten_param");
    const int first = input.axis(flatten.integer("axis"));
    const int end = input.axis(flatten.integer("end_axis")) + 1;
    require(first < end, "end_axis comes before axis");
    return input.slice(0, first)
        .followed_by({input.count(first, end)})
        .followed_by(input.slice(end));
  }
};

class ReshapeLayer : public RegroupLayer {
  TypeTraits type_traits() const override { return {.shares_data = true}; }
  Shape new_shape(const Shape& input) const override {
    const Params& own = params().message("reshape_param");
    const Index axis = own.integer("axis"), axes = own.integer("num_axes");
    const Index first = axis < 0 ? input.axes() + axis + 1 : axis;
    const Index end = axes == -1 ? input.axes() : first + axes;
    require(first >= 0 && first <= end && end <= input.axes(), "axis ", axis, " and num_axes ",
            axes, " do not fit the bottom, of shape ", input);

    const Shape wanted = own.message("shape").integers("dim");
    Shape shape = input.slice(0, first).followed_by(wanted).followed_by(input.slice(end));
    Index* inferred = nullptr;
    for (Index a = first; a < first + wanted.axes(); ++a) {
      if (shape[a] == 0) shape[a] = input[input.axis(a)];
      if (shape[a] != -1) continue;
      require(!inferred, "only one dim may be -1");
      *(inferred = &shape[a]) = 1;
    }
    shape.validate();
    if (inferred && shape.count() > 0) *inferred = input.count() / shape.count();
    require(shape.count() == input.count(), "the bottom, of shape ", input, ", cannot take shape ",
            wanted);
    return shape;
  }
};

REGISTER_LAYER_CLASS(Flatten);
REGISTER_LAYER_CLASS(Reshape);

}  // namespace caffe
