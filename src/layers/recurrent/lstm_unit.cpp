#include "layers/recurrent/lstm_cell.hpp"

namespace caffe {

// From the previous cells, the gates and the sequence flags to the cells and the hidden state.
class LSTMUnitLayer : public Layer {
 public:
  LayerTraits traits() const override {
    return {.bottoms = {3, 3}, .tops = {2, 2}, .differentiable_bottoms = 2};
  }

  void reshape(const Blobs& bottom, const Blobs& top) override {
    const Shape& cells = bottom[0]->shape();
    const Index items = cells.size_or_one(1), width = cells.size_or_one(2);
    require(cells == Shape{1, items, width} && bottom[1]->shape() == Shape{1, items, 4 * width} &&
                bottom[2]->shape() == Shape{1, items},
            "the bottoms must be (1, N, D), (1, N, 4D) and (1, N), not ", cells, ", ",
            bottom[1]->shape(), " and ", bottom[2]->shape());
    extent_ = {1, items, width};
    for (const BlobPtr& blob : top) blob->reshape(cells);
  }

  void forward(Recorder& recorder, const Ports& ports) const override {
    recorder.map(extent_, LstmStep{inputs(ports), ports.top[0].data, ports.top[1].data}, 1,
                 kLstmCycles);
  }

  void backward(Recorder& recorder, const Ports& ports) const override {
    const auto diff = [&](const Port& port) {
      return port.wants_gradient ? port.diff : recorder.scratch(port.count());
    };
    recorder.map(extent_,
                 LstmStepGradient{inputs(ports), ports.top[0].diff, ports.top[1].diff,
                                  diff(ports.bottom[0]), diff(ports.bottom[1])},
                 1, kLstmCycles);
  }

 private:
  LstmInputs inputs(const Ports& ports) const {
    return {extent_.inner, ports.bottom[0].data, ports.bottom[1].data, ports.bottom[2].data};
  }

  Extent extent_{};
};

REGISTER_LAYER_CLASS(LSTMUnit);

}  // namespace caffe
