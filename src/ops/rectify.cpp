#include "caffe/device/tensor.hpp"

namespace caffe {

// The output's own rectifier or gate does the work.
struct Transfer {
  CAFFE_KERNEL;
  Index width;
  Input from;
  Output to;

  template <int L>
  CAFFE_INLINE void at(Index n, Index y, Index x, Index c) const {
    to.store(n, y * width + x, c, from.load<L>(n, y * width + x, c));
  }
};

}  // namespace caffe

#ifndef CAFFE_DEVICE_CODE

#include "caffe/ops/rectify.hpp"

namespace caffe {

void Rectify::forward(Recorder& recorder, const Ports& ports) const {
  const Sites sites = ports.top[0].sites();
  const Output to{ports.top[0].write_data().tensor, rectifier};
  recorder.map_channels(sites, to.tensor, Transfer{sites.width, ports.bottom[0].read_data(), to});
}

void Rectify::backward(Recorder& recorder, const Ports& ports) const {
  const Port &bottom = ports.bottom[0], &top = ports.top[0];
  if (!bottom.wants_gradient) return;
  const Output to{bottom.write_diff().tensor,
                  rectifier,
                  {},
                  (rectifier.output_shows_gate() ? top : bottom).read_data()};
  recorder.map_channels(top.sites(), to.tensor, Transfer{top.sites().width, top.read_diff(), to});
}

}  // namespace caffe

#endif
