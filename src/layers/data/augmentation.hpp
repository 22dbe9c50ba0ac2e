// Colour jitter, random erasing, mixup and cutmix, with torchvision's formulas.
#pragma once

#include "layers/data/stored_records.hpp"

namespace caffe {

struct Colour {
  float red, green, blue;

  CAFFE_INLINE float grey() const { return 0.2989f * red + 0.587f * green + 0.114f * blue; }

  // Moves away from a grey level by a factor, within black and white.
  CAFFE_INLINE Colour scaled(float factor, float from, float white) const {
    const auto one = [&](float v) { return min(max(from + factor * (v - from), 0.f), white); };
    return {one(red), one(green), one(blue)};
  }

  // Keeps the value and the saturation. A sector is a sixth of a turn.
  CAFFE_INLINE Colour turned(float sectors) const {
    const float most = max(red, max(green, blue)), range = most - min(red, min(green, blue));
    const float rise = most == red     ? green - blue
                       : most == green ? blue - red + 2 * range
                                       : red - green + 4 * range;
    const float hue = rise / max(range, 1e-20f) + sectors;
    const auto one = [&](float start) {
      const float sector = start + hue - 6 * floorf((start + hue) * (1.f / 6));
      return most - range * min(max(min(sector, 4 - sector), 0.f), 1.f);
    };
    return {one(5), one(3), one(1)};
  }
};

struct Pictures {
  StoredArrays stored;
  Index red, green, blue;  // their channels, which are all 0 in a grey picture
  float white;

  CAFFE_INLINE Index pixels() const { return stored.height * stored.width; }
  CAFFE_INLINE Colour at(Index record, Index pixel) const {
    return {stored.at(record, red, pixel), stored.at(record, green, pixel),
            stored.at(record, blue, pixel)};
  }
};

// As settings, the largest changes. As an item's draws, three factors and an angle in sectors.
struct Jitter {
  float brightness, contrast, saturation, hue;
};

struct DrawnJitter {
  Jitter jitter;
  float mean_grey;  // after the change of brightness
  Index record;
};

struct DrawJitter {
  CAFFE_KERNEL;
  Batch batch;
  Pictures pictures;
  Jitter most;
  DrawnJitter* drawn;

  template <class Team>
  CAFFE_INLINE void operator()(Index item, Team team) const {
    const Random random = batch.draws(item).fork(3);
    const auto factor = [&](float change, int key) {
      const float least = max(1 - change, 0.f);
      return least + (1 + change - least) * random.uniform(key);
    };
    const Jitter own{factor(most.brightness, 0), factor(most.contrast, 1),
                     factor(most.saturation, 2), 6 * most.hue * (2 * random.uniform(3) - 1)};
    const Index record = batch.record(item), pixels = most.contrast > 0 ? pictures.pixels() : 0;
    // Whole numbers add up in any order, so the loop can use vectors.
    const float unit = pictures.white / (1 << 16);
    Int64 total = 0;
    for (Index i = team.rank; i < pixels; i += team.size) {
      const Colour colour = pictures.at(record, i).scaled(own.brightness, 0, pictures.white);
      total += int(colour.grey() * (1 / unit) + 0.5f);
    }
    const float mean = team.sum(float(total)) * unit / float(pictures.pixels());
    if (team.rank == 0) drawn[item] = {own, mean, record};
  }
};

struct JitterColours {
  CAFFE_KERNEL;
  static constexpr Index kPart = 1024;
  Pictures pictures;
  const DrawnJitter* drawn;
  float* jittered;

  template <class Team>
  CAFFE_INLINE void operator()(Index, Index item, Index part, Team team) const {
    const DrawnJitter own = drawn[item];
    const Index pixels = pictures.pixels(), end = min((part + 1) * kPart, pixels);
    float* const to = jittered + item * pictures.stored.stride;
    const auto lit = [&](Index i) {
      return pictures.at(own.record, i)
          .scaled(own.jitter.brightness, 0, pictures.white)
          .scaled(own.jitter.contrast, own.mean_grey, pictures.white);
    };
    if (pictures.stored.channels == 1) {
      for (Index i = part * kPart + team.rank; i < end; i += team.size) to[i] = lit(i).red;
      return;
    }
#ifndef CAFFE_DEVICE_CODE
#pragma GCC ivdep
#endif
    for (Index i = part * kPart + team.rank; i < end; i += team.size) {
      Colour colour = lit(i);
      colour = colour.scaled(own.jitter.saturation, colour.grey(), pictures.white);
      colour = colour.turned(own.jitter.hue);
      to[pictures.red * pixels + i] = colour.red;
      to[pictures.green * pixels + i] = colour.green;
      to[pictures.blue * pixels + i] = colour.blue;
    }
  }
};

struct ImageBox {
  int top, bottom, left, right;

  CAFFE_INLINE bool has(int y, int x) const {
    return (y >= top) & (y < bottom) & (x >= left) & (x < right);
  }
};

// The logarithm of a Gamma(alpha) variate: Marsaglia and Tsang's for alpha + 1, times U^(1/alpha).
CAFFE_INLINE float log_gamma_variate(float alpha, Random random) {
  const float d = alpha + 2.f / 3;
  for (int attempt = 1;; ++attempt) {
    const Random own = random.fork(attempt);
    const float x = own.normal(), root = 1 + x / sqrtf(9 * d), v = root * root * root;
    if (v > 0 && logf(own.uniform(2)) < x * x / 2 + d * (1 - v + logf(v)))
      return logf(d * v) + logf(random.uniform(0)) / alpha;
  }
}

struct Blending {
  float erase_probability, mixup_alpha, cutmix_alpha;

  CAFFE_INLINE bool mixes() const { return mixup_alpha > 0 || cutmix_alpha > 0; }
};

struct DrawnBlend {
  ImageBox erased, pasted;
  float kept;  // the item's own share outside the pasted box
};

// Neighbours pair up, so that a batch can be cut into even parts without changing any item.
CAFFE_INLINE Index partner_of(Index item, Index batch) {
  return (item ^ 1) < batch ? item ^ 1 : max(item - 1, 0);
}

struct DrawBlend {
  CAFFE_KERNEL;
  Batch batch;
  Blending settings;
  int height, width;
  const float* labels;
  DrawnBlend* drawn;
  float* mixtures;  // for each item, its partner's label and its own share

  CAFFE_INLINE ImageBox erased_box(Random random) const {
    constexpr float kLeastArea = 0.02f, kMostArea = 0.33f, kLeastAspect = 0.3f, kMostAspect = 3.3f;
    constexpr int kAttempts = 10;
    if (random.uniform(0) >= settings.erase_probability) return {};
    for (int attempt = 1; attempt <= kAttempts; ++attempt) {
      const Random own = random.fork(attempt);
      const float area =
          float(height) * float(width) * (kLeastArea + (kMostArea - kLeastArea) * own.uniform(0));
      const float aspect = kLeastAspect * powf(kMostAspect / kLeastAspect, own.uniform(1));
      const int rows = int(sqrtf(area * aspect) + 0.5f), columns = int(sqrtf(area / aspect) + 0.5f);
      if (rows >= height || columns >= width) continue;
      const int y = int(own.below(height - rows + 1, 2)),
                x = int(own.below(width - columns + 1, 3));
      return {y, y + rows, x, x + columns};
    }
    return {};
  }

  CAFFE_INLINE ImageBox pasted_box(Random random, float share) const {
    const int y = int(random.below(height, 3)), x = int(random.below(width, 4));
    const int rows = int(sqrtf(share) / 2 * float(height));
    const int columns = int(sqrtf(share) / 2 * float(width));
    return {max(y - rows, 0), min(y + rows, height), max(x - columns, 0), min(x + columns, width)};
  }

  CAFFE_INLINE void operator()(Index item) const {
    DrawnBlend own{erased_box(batch.draws(item).fork(4)), {}, 1};
    if (settings.mixes()) {
      const Random random = batch.draws(item).fork(5);
      const bool cuts =
          settings.cutmix_alpha > 0 && (settings.mixup_alpha == 0 || random.below(2, 2));
      const float alpha = cuts ? settings.cutmix_alpha : settings.mixup_alpha;
      float share = 1 / (1 + expf(log_gamma_variate(alpha, random.fork(0)) -
                                  log_gamma_variate(alpha, random.fork(1))));
      if (cuts) {
        const ImageBox box = own.pasted = pasted_box(random, 1 - share);
        share = 1 - float(box.bottom - box.top) * float(box.right - box.left) /
                        (float(height) * float(width));
      } else {
        own.kept = share;
      }
      mixtures[2 * item] = labels[batch.record(partner_of(item, batch.size))];
      mixtures[2 * item + 1] = share;
    }
    drawn[item] = own;
  }
};

// Writes one row of one image.
struct BlendImages {
  CAFFE_KERNEL;
  Index batch;
  int width;
  const DrawnBlend* drawn;
  Input plain;
  Tensor<float> images;

  template <class Team>
  CAFFE_INLINE void operator()(Index, Index item, Index row, Team team) const {
    const Index partner = partner_of(item, batch);
    const DrawnBlend own = drawn[item];
    const ImageBox erased = drawn[partner].erased;
    const int y = int(row);
    for (Index c = 0; c < plain.channels; ++c) {
      const float* const first = plain.data + plain.offset(item, row * width, c);
      const float* const second = plain.data + plain.offset(partner, row * width, c);
      float* const to = images.data + images.offset(item, row * width, c);
      for (int x = team.rank; x < width; x += team.size) {
        const float kept = own.pasted.has(y, x) ? 0 : own.kept;
        to[x * images.pixel_stride] = first[x] * (own.erased.has(y, x) ? 0 : kept) +
                                      second[x] * (erased.has(y, x) ? 0 : 1 - kept);
      }
    }
  }
};

}  // namespace caffe
