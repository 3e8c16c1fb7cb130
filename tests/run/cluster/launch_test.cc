#include "run/cluster/launch.h"

#include <gtest/gtest.h>

#include <string>

#include "base/errors.h"
#include "base/network.h"
#include "run/cluster/placement.h"

namespace cohort::run {
namespace {

/// One word for each machine, with r for a rank and w for a worker.
std::string picture(int64_t ranks, int64_t workers, int64_t machines) {
  const Placement placement(ranks, workers, machines);
  std::vector<std::string> words(machines);
  for (int64_t rank = 0; rank < ranks; ++rank) words[placement.machine_of(rank)] += 'r';
  for (int64_t worker = 0; worker < workers; ++worker)
    words[placement.machine_of(ranks + worker)] += 'w';
  std::string text;
  for (int64_t machine = 0; machine < machines; ++machine) {
    EXPECT_EQ(words[machine], std::string(placement.ranks_on(machine), 'r') +
                                  std::string(placement.workers_on(machine), 'w'));
    text += words[machine] + " ";
  }
  return text + std::to_string(placement.local_shard_size());
}

TEST(Placement, RanksFillTheFirstMachinesAndWorkersTheRest) {
  EXPECT_EQ(picture(2, 3, 1), "rrwww 2");
  EXPECT_EQ(picture(4, 2, 4), "rr rr w w 2");
  EXPECT_EQ(picture(6, 2, 2), "rrrr rrww 2");
  EXPECT_EQ(picture(3, 0, 2), "rr r 3");
  EXPECT_EQ(picture(2, 1, 3), "r r w 1");
  EXPECT_THROW(Placement(1, 1, 3), BadInput);
  EXPECT_THROW(Placement(100, 29, 1), BadInput);
}

TEST(HostPort, ReadsAHostWithOrWithoutAPort) {
  const auto read = [](std::string_view text) {
    const auto place = HostPort::parse(text);
    return place ? place->text() : "refused";
  };
  EXPECT_EQ(read("node-1.lab"), "node-1.lab:0");
  EXPECT_EQ(read("tcp://10.0.0.1:65535"), "10.0.0.1:65535");
  for (const char* text : {"", "29600", ":1", "a:", "a:65536", "a:-1", "a:1x", "a b", "[::1]:1"}) {
    EXPECT_EQ(read(text), "refused") << text;
  }
}

}  // namespace
}  // namespace cohort::run
