#include <optional>

#include "caffe/filler.hpp"

namespace caffe {

// Draws its random tops anew in each pass. Constant tops are filled once, so they can be set.
class DummyDataLayer : public Layer {
 public:
  LayerTraits traits() const override { return {{0, 0}, {1, Arity::kAny}}; }

  void setup(const Blobs&, const Blobs& top) override {
    const Params& dummy = params().message("dummy_data_param");
    // Each field has one value for all tops, or one for each.
    const auto pick = [&](const char* field, int i) {
      const int values = dummy.size(field);
      require(values == 1 || values == std::ssize(top), "there are ", values, ' ', field,
              " values for ", top.size(), " tops");
      return values == 1 ? 0 : i;
    };
    for (int i = 0; i < std::ssize(top); ++i) {
      Shape shape;
      if (dummy.has("num")) {
        require(!dummy.has("shape"), "give shape or num, channels, height and width, not both");
        for (const char* field : {"num", "channels", "height", "width"}) {
          shape.push_back(dummy.integer(field, pick(field, i)));
        }
      } else {
        shape = dummy.message("shape", pick("shape", i)).integers("dim");
      }
      top[i]->reshape(shape);
      shapes_.push_back(shape);
      std::optional<Filler>& filler = fillers_.emplace_back();
      if (dummy.has("data_filler"))
        filler.emplace(dummy.message("data_filler", pick("data_filler", i)), shape);
      if (filler && !filler->is_constant()) continue;
      top[i]->reveal();
      if (filler) filler->fill(*top[i], {});
      filler.reset();
    }
    create_cursor();
  }

  void reshape(const Blobs&, const Blobs& top) override {
    for (size_t i = 0; i < top.size(); ++i) {
      if (fillers_[i]) top[i]->reshape(shapes_[i]);
    }
  }

  void forward(Recorder& recorder, const Ports& ports) const override {
    Cursor* const place = recorder.use<Cursor>(cursor());
    for (size_t i = 0; i < fillers_.size(); ++i) {
      if (!fillers_[i]) continue;
      fillers_[i]->record(recorder, place, ports.top[i].data);
      recorder.map(1, AdvanceCursor{place});
    }
  }

 private:
  std::vector<Shape> shapes_;
  std::vector<std::optional<Filler>> fillers_;
};

REGISTER_LAYER_CLASS(DummyData);

}  // namespace caffe
