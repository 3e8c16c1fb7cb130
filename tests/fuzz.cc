// Feeds the readers of outside bytes with seeded mutations, under the address and
// undefined-behaviour sanitizers. Usage: cohort_fuzz ROUNDS SEED. A reader may refuse, and must do
// nothing worse.
#include <ATen/ops/empty.h>

#include <fstream>
#include <iostream>
#include <random>

#include "base/errors.h"
#include "comm/codec.h"
#include "comm/delta.h"
#include "policy/model/safetensors.h"
#include "scratch_folder.h"

namespace cohort {
namespace {

using namespace std::string_view_literals;

/// msgpack headers that claim much, and JSON numbers at the edges of their types.
constexpr std::array kFragments = {"\xdd\xff\xff\xff\xff"sv,
                                   "\xdf\x7f\xff\xff\xff"sv,
                                   "\xdb\xff\xff\xff\xff"sv,
                                   "\xc6\x00\x00\x10\x00"sv,
                                   "\xcf\xff\xff\xff\xff\xff\xff\xff\xff"sv,
                                   "\xd3\x80\0\0\0\0\0\0\0"sv,
                                   "\xcb\x7f\xf8\0\0\0\0\0\0"sv,
                                   "\xc7\xff\x01"sv,
                                   "\xc0"sv,
                                   "\x90"sv,
                                   "\x80"sv,
                                   "\x91\x91\x91\x91\x91\x91\x91\x91\x91"sv,
                                   "0"sv,
                                   "-1"sv,
                                   "1e308"sv,
                                   "0.5"sv,
                                   "4294967296"sv,
                                   "9223372036854775807"sv,
                                   "18446744073709551615"sv,
                                   "0,4611686018427387904,4611686018427387904"sv,
                                   "[[[["sv,
                                   "null"sv,
                                   "[]"sv,
                                   "{}"sv,
                                   R"("\u0000")"sv};

std::string mutated(std::string bytes, std::mt19937& random) {
  for (size_t edits = 1 + (random() % 3); edits > 0; --edits) {
    const size_t place = random() % (bytes.size() + 1);
    const size_t length = random() % 4 == 0 ? random() % 40 : random() % 2;
    switch (random() % 5) {
      case 0:
        bytes.replace(place, 1, 1, static_cast<char>(random()));
        break;
      case 1:
        bytes.erase(place, length);
        break;
      case 2:
        bytes.insert(place, bytes.substr(random() % (bytes.size() + 1), length));
        break;
      default:
        bytes.replace(place, length, kFragments[random() % kFragments.size()]);
    }
  }
  return bytes;
}

/// `read` returns whether it accepted. What it accepts is mutated further, to reach deeper.
bool fuzz(std::string_view name, std::vector<std::string> corpus, int64_t rounds,
          std::mt19937& random, const std::function<bool(const std::string&)>& read) {
  const size_t seeds = corpus.size();
  int64_t accepted = 0;
  for (int64_t round = 0; round < rounds; ++round) {
    std::string input = mutated(corpus[random() % corpus.size()], random);
    if (!read(input)) continue;
    ++accepted;
    if (input.size() > 4096) continue;
    (corpus.size() < 4 * seeds ? corpus.emplace_back() : corpus[seeds + (random() % (3 * seeds))]) =
        std::move(input);
  }
  std::cout << name << ": " << accepted << " of " << rounds << " accepted\n";
  return accepted > 0 && accepted < rounds;
}

template <size_t... kIndex>
std::vector<std::string> sample_messages(std::index_sequence<kIndex...> /*all*/) {
  const comm::Group group{{3, 4, {1, 2}}, {{{9}, {-0.25}, {7}, {true}, 1.5, true}}, {0.5}};
  const comm::WeightManifest manifest{1, {{0, true, "Float", 4}}, {{{0, "path", "host", 1}, {2}}}};
  return {comm::encode(comm::Message(std::in_place_index<kIndex>))...,
          comm::encode(comm::Sampled{group}),
          comm::encode(comm::Share{{group}}),
          comm::encode(comm::Sync{manifest, comm::BroadcastRank()}),
          comm::encode(comm::Bucket{true, {1, 2, 3}}),
          comm::encode(comm::Scored{.completions = {"a"}, .rewards = {{1.0, std::nullopt}}})};
}

bool read_message(const std::string& bytes) {
  std::string again;
  try {
    again = comm::encode(comm::decode(bytes));
  } catch (const std::runtime_error&) {
    return false;
  }
  if (comm::name_of(comm::decode(again)) != comm::name_of(comm::decode(bytes))) std::abort();
  return true;
}

bool read_delta(const std::string& bytes) {
  std::vector<uint8_t> buffer(600);
  try {
    comm::apply_delta(std::vector<uint8_t>(bytes.begin(), bytes.end()), buffer);
    return true;
  } catch (const std::runtime_error&) {
    return false;
  }
}

/// Most files get the right length of their header, or none would get further.
bool read_safetensors(const std::filesystem::path& file, const std::string& header,
                      std::mt19937& random) {
  const uint64_t size =
      random() % 16 == 0 ? uint64_t{random()} << (random() % 33) >> (random() % 33) : header.size();
  std::ofstream(file, std::ios::binary).write(reinterpret_cast<const char*>(&size), sizeof size)
      << header << std::string(random() % 4 == 0 ? random() % 64 : 64, '\1');
  try {
    for (const auto& [name, stored] : policy::list_safetensors(file)) {
      int64_t count = 1;
      for (const int64_t extent : stored.shape) count *= extent;
      stored.read(0, at::empty({count}, at::kFloat));
    }
    return true;
  } catch (const BadInput&) {
    return false;
  }
}

}  // namespace
}  // namespace cohort

// LibTorch keeps its registries until the process ends.
extern "C" const char* __asan_default_options() { return "detect_leaks=0"; }  // NOLINT

int main(int argc, char** argv) {
  using namespace cohort;
  if (argc != 3) return 2;
  const int64_t rounds = std::stoll(argv[1]);
  std::mt19937 random(std::stoul(argv[2]));
  const ScratchFolder folder;
  const std::string header =
      R"({"a":{"dtype":"F32","shape":[2,3],"data_offsets":[0,24]},)"
      R"("b":{"dtype":"BF16","shape":[0],"data_offsets":[24,24]},"__metadata__":{}})";
  const auto messages =
      sample_messages(std::make_index_sequence<std::variant_size_v<comm::Message>>());
  const bool both_ways =
      fuzz("messages", messages, rounds, random, read_message) &&
      fuzz("deltas", {"\1\2\x80\1\xff\xff\3"}, rounds, random, read_delta) &&
      fuzz("safetensors", {header}, rounds, random, [&](const std::string& text) {
        return read_safetensors(folder / "file", text, random);
      });
  return both_ways ? 0 : 1;
}
