#include "caffe/ops/rectify.hpp"

#include "caffe/channelwise.hpp"

namespace caffe {
namespace {

// The output's own rectifier or gate does the work.
void transfer(Recorder& recorder, const Port& port, Input from, Epilogue to) {
  map_pixels(recorder, port.shape.size_or_one(0), port.geometry(), to.tensor,
             Affine{from, nullptr, nullptr, nullptr, to});
}

}  // namespace

void Rectify::forward(Recorder& recorder, const Ports& ports) const {
  const Port& top = ports.top[0];
  transfer(recorder, top, ports.bottom[0].read_data(), {top.write_data().tensor, rectifier});
}

void Rectify::backward(Recorder& recorder, const Ports& ports) const {
  const Port &bottom = ports.bottom[0], &top = ports.top[0];
  if (!bottom.wants_gradient) return;
  const Input gating = (rectifier.output_shows_gate() ? top : bottom).read_data();
  transfer(recorder, top, top.read_diff(), {bottom.write_diff().tensor, rectifier, {}, gating});
}

}  // namespace caffe
