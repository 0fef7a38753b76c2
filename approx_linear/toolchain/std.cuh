// What a C++ model may use of the standard library on a GPU, beside all of libc.cuh.
namespace std {

using namespace ::c;
using ::int16_t;
using ::int32_t;
using ::int64_t;
using ::int8_t;
using ::uint16_t;
using ::uint32_t;
using ::uint64_t;
using ::uint8_t;

template <class T>
constexpr T min(T a, T b) {
  return b < a ? b : a;
}

template <class T>
constexpr T max(T a, T b) {
  return a < b ? b : a;
}

// A float must not be converted to the int that C's abs takes.
template <class T>
constexpr auto abs(T value) {
  return value <= 0 ? 0 - value : +value;
}

}  // namespace std
