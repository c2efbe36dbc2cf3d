// A line's outline is the line with each run of digits as one 0.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string_view>
#include <vector>

namespace scalekeeper::analysis {

// Every byte of a log passes through here, so it works on whole words, also past a line's end.
class Outliner {
 public:
  // This many bytes after each line must be readable.
  static constexpr std::size_t padding = 64;

  // Valid until the next call.
  std::string_view outline_of(std::string_view line) {
    if (outline_.size() < line.size() + padding) {
      outline_.resize(line.size() + padding);
      dropped_.resize((line.size() / 2) + 2);
    }
    const char* const text = line.data();
    char* const outline = outline_.data();
    std::uint32_t* dropped = dropped_.data();
    std::size_t size = 0;
    std::size_t copied = 0;  // The line up to here is dealt with.
    const auto copy_up_to = [&](std::size_t end) {
      std::memcpy(outline + size, text + copied, piece);
      for (std::size_t done = piece; copied + done < end; done += piece)
        std::memcpy(outline + size + done, text + copied + done, piece);
      size += end - copied;
    };
    std::uint64_t in_run = 0;
    // One place past the end is looked at too, so that every run ends.
    for (std::size_t block = 0; block <= line.size(); block += 64) {
      const std::uint64_t digits = digits_in(text + block, line.size() - block);
      for (std::uint64_t edges = digits ^ ((digits << 1) | in_run); edges != 0;
           edges &= edges - 1) {
        const std::size_t at = block + std::countr_zero(edges);
        if (in_run == 0) {
          copy_up_to(at);
          outline[size++] = '0';
        } else {
          copied = at;
          *++dropped = static_cast<std::uint32_t>(at - size);
        }
        in_run ^= 1;
      }
    }
    copy_up_to(line.size());
    return {outline, size};
  }

  // Where in the latest line a place in its outline is, given the runs of digits before it.
  [[nodiscard]] std::size_t place_in_line(std::size_t place, std::size_t runs_before) const {
    return place + dropped_[runs_before];
  }

 private:
  static constexpr std::size_t piece = 32;

  // A bit for each digit among the first 64 characters.
  static std::uint64_t digits_in(const char* text, std::size_t size) {
    static_assert(std::endian::native == std::endian::little);
    constexpr std::uint64_t each_byte = 0x0101010101010101;
    std::uint64_t bits = 0;
    for (std::size_t at = 0; at < 64 && at < size; at += 8) {
      std::uint64_t word = 0;
      std::memcpy(&word, text + at, sizeof word);
      // Digits become 0 to 9, and adding 118 sets the top bit of any other byte.
      word ^= each_byte * '0';
      const std::uint64_t tops =
          ~(((word & (each_byte * 127)) + (each_byte * 118)) | word) & (each_byte * 128);
      // The product gathers the eight top bits in its highest byte.
      bits |= ((tops * 0x0002040810204081) >> 56) << at;
    }
    return size < 64 ? bits & ((std::uint64_t{1} << size) - 1) : bits;
  }

  std::vector<char> outline_;
  std::vector<std::uint32_t> dropped_;  // The digits left out by the first n runs.
};

}  // namespace scalekeeper::analysis
