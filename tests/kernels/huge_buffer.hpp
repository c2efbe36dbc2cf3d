#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstddef>
#include <cstdint>
#include <stdexcept>

namespace scalekeeper {

// More than 2^32 fp16 zeros in little memory. Up to `aliased` they are the same few pages again and
// again, so only zero may be written there. The rest is ordinary memory.
class HugeBuffer {
 public:
  static constexpr std::size_t aliased = std::size_t{1} << 32;
  static constexpr std::size_t count = aliased + 10077;

  HugeBuffer()
      : data_(static_cast<std::uint16_t*>(
            map(nullptr, bytes, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1))) {
    constexpr std::size_t window = std::size_t{1} << 22;
    const int file = memfd_create("zeros", 0);
    if (ftruncate(file, window * 2) != 0) throw std::runtime_error("cannot size a memory file");
    for (std::size_t at = 0; at < aliased; at += window)
      map(data_ + at, window * 2, MAP_SHARED | MAP_FIXED, file);
    close(file);
  }
  HugeBuffer(const HugeBuffer&) = delete;
  HugeBuffer(HugeBuffer&&) = delete;
  HugeBuffer& operator=(const HugeBuffer&) = delete;
  HugeBuffer& operator=(HugeBuffer&&) = delete;
  ~HugeBuffer() { munmap(data_, bytes); }

  [[nodiscard]] std::uint16_t* data() const { return data_; }

 private:
  static constexpr std::size_t bytes = count * 2;

  static void* map(void* at, std::size_t size, int flags, int file) {
    void* memory = mmap(at, size, PROT_READ | PROT_WRITE, flags, file, 0);
    if (memory == MAP_FAILED) throw std::runtime_error("cannot map memory");
    return memory;
  }

  std::uint16_t* data_;
};

}  // namespace scalekeeper
