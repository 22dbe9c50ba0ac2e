#define BOOST_TEST_MODULE qcaffe
#include <boost/test/included/unit_test.hpp>
