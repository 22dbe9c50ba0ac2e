#include <algorithm>
#include <cmath>

#include "layers/detection/box_params.hpp"

namespace caffe {

// SSD's default boxes. They depend only on shapes, so they are a constant of the plan.
class PriorBoxLayer : public Layer {
 public:
  LayerTraits traits() const override { return {.bottoms = {2, 2}, .differentiable_bottoms = 0}; }
  OperatorTraits operator_traits() const override { return {.any_layout = true}; }

  void setup(const Blobs&, const Blobs&) override {
    boxes_ = cell_boxes();
    variances_ = positive("variance");
    if (variances_.size() <= 1)
      variances_.assign(4, variances_.empty() ? 0.1f : own().real("variance"));
    require(variances_.size() == 4, "give one variance or four, not ", variances_.size());
    for (const auto& [both, stem] : {std::pair{"img_size", "img"}, {"step", "step"}}) {
      const std::string height = text(stem, "_h"), width = text(stem, "_w");
      require(own().has(height) == own().has(width), "give both ", height, " and ", width);
      require(!own().has(both) || !own().has(height), "give ", both, " or ", height, " and ", width,
              ", not both");
    }
    for (const char* field : {"step", "step_h", "step_w"})
      require(own().real(field) >= 0, field, " cannot be negative");
  }

  void reshape(const Blobs& bottom, const Blobs& top) override {
    for (const BlobPtr& blob : bottom) require_images(blob->shape());
    top[0]->reshape({1, 2, 4 * bottom[0]->shape().count(2) * std::ssize(boxes_)});
  }

  void forward(Recorder& recorder, const Ports& ports) const override {
    const Port& top = ports.top[0];
    const Grid rows = grid(ports, 2, "_h"), columns = grid(ports, 3, "_w");
    const Input layout = top.read_data();
    const bool clips = own().flag("clip");
    std::vector<float> values(top.count());
    Index next = 0;
    for (Index y = 0; y < rows.cells; ++y) {
      for (Index x = 0; x < columns.cells; ++x) {
        for (const auto [width, height] : boxes_) {
          for (const float edge : {columns.edge(x, -width), rows.edge(y, -height),
                                   columns.edge(x, width), rows.edge(y, height)}) {
            values[layout.offset(0, next, 0)] = clips ? std::clamp(edge, 0.f, 1.f) : edge;
            values[layout.offset(0, next, 1)] = variances_[next % 4];
            ++next;
          }
        }
      }
    }
    recorder.copy(top.count(), recorder.constant(values), top.data);
  }

 protected:
  struct Size {
    double width, height;
  };

  std::vector<float> positive(const char* field) const { return positive_values(own(), field); }

 private:
  // One axis of the feature map, in the image's pixels.
  struct Grid {
    Index cells;
    double image, step, offset;

    float edge(Index cell, double size) const {
      return float(((double(cell) + offset) * step + size / 2) / image);
    }
  };

  const Params& own() const { return params().message("prior_box_param"); }

  Grid grid(const Ports& ports, int axis, const std::string& suffix) const {
    const Index cells = ports.bottom[0].shape[axis];
    const Index stated = max(own().integer("img_size"), own().integer("img" + suffix));
    const double image = double(stated ? stated : ports.bottom[1].shape[axis]);
    const double step = max(own().real("step"), own().real("step" + suffix));
    return {cells, image, step > 0 ? step : image / double(cells), own().real("offset")};
  }

  // Those other than 1.
  std::vector<float> aspect_ratios() const {
    std::vector<float> ratios{1};
    for (const float ratio : positive("aspect_ratio")) {
      if (std::ranges::any_of(ratios, [&](float r) { return std::abs(r - ratio) < 1e-6; }))
        continue;
      ratios.push_back(ratio);
      if (own().flag("flip")) ratios.push_back(1 / ratio);
    }
    return {ratios.begin() + 1, ratios.end()};
  }

  virtual std::vector<Size> cell_boxes() const {
    const std::vector<float> least = positive("min_size"), most = positive("max_size");
    require(!least.empty(), "min_size is missing");
    require(most.empty() || most.size() == least.size(), "there are ", most.size(),
            " max_size values for ", least.size(), " min_size values");
    std::vector<Size> boxes;
    for (size_t i = 0; i < least.size(); ++i) {
      const double side = std::trunc(least[i]);  // as SSD does, and so as its models were trained
      boxes.push_back({side, side});
      if (!most.empty()) {
        require(most[i] > least[i], "max_size ", most[i], " must be above min_size ", least[i]);
        const double between = std::sqrt(side * std::trunc(most[i]));
        boxes.push_back({between, between});
      }
      for (const double ratio : aspect_ratios())
        boxes.push_back({side * std::sqrt(ratio), side / std::sqrt(ratio)});
    }
    return boxes;
  }

  std::vector<Size> boxes_;
  std::vector<float> variances_;
};

// Intel's, with boxes of listed sizes.
class PriorBoxClusteredLayer : public PriorBoxLayer {
  std::vector<Size> cell_boxes() const override {
    const std::vector<float> widths = positive("width"), heights = positive("height");
    require(!widths.empty() && widths.size() == heights.size(),
            "each box needs a width and a height, but there are ", widths.size(), " and ",
            heights.size());
    std::vector<Size> boxes;
    for (size_t i = 0; i < widths.size(); ++i) boxes.push_back({widths[i], heights[i]});
    return boxes;
  }
};

REGISTER_LAYER_CLASS(PriorBox);
REGISTER_LAYER_CLASS(PriorBoxClustered);

}  // namespace caffe
