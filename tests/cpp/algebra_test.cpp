#include "caffe/kernel/random.hpp"
#include "support.hpp"

using namespace caffe;

BOOST_AUTO_TEST_CASE(every_form_of_the_product_is_hamiltons) {
  std::mt19937 random;
  for (int trial = 0; trial < 100; ++trial) {
    const std::vector<float> p = normals(random, 16), q = normals(random, 16);
    const Mixed<16> left = mix_left(Pack<16>::load(p.data())),
                    right = mix_right(Pack<16>::load(q.data()));
    float eight[16];
    unmix(Mixed<16>{left.plain * right.plain, left.sums * right.sums}).store(eight);
    for (int i = 0; i < 16; i += 4) {
      float sixteen[4] = {};
      for (int a = 0; a < 4; ++a) {
        for (int b = 0; b < 4; ++b) sixteen[a ^ b] += hamilton_sign(a, b) * p[i + a] * q[i + b];
      }
      const Exact expected = exact(Quad::load(&p[i])) * exact(Quad::load(&q[i]));
      BOOST_TEST(abs(exact(Quad::load(eight + i)) - expected) < 1e-6 * abs(expected));
      BOOST_TEST(abs(exact(Quad::load(sixteen)) - expected) < 1e-6 * abs(expected));
    }
  }
}

BOOST_AUTO_TEST_CASE(shuffling_is_a_fair_permutation) {
  for (const int count : {1, 2, 5, 16, 17, 100}) {
    constexpr int kEpochs = 4000;
    std::vector<int> seen(count * count);
    for (int epoch = 0; epoch < kEpochs; ++epoch) {
      std::vector<bool> taken(count);
      for (int i = 0; i < count; ++i) {
        const Int64 record = Random{7}.fork(epoch).permute(i, count);
        BOOST_REQUIRE(record < count && !taken[record]);
        taken[record] = true;
        ++seen[i * count + record];
      }
    }
    const double expected = double(kEpochs) / count;
    for (const int times : seen) BOOST_TEST(std::abs(times - expected) < 5 * std::sqrt(expected));
  }
}
