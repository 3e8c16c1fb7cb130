#include "comm/codec.h"

#include <gtest/gtest.h>

#include <nlohmann/json.hpp>
#include <random>

#include "comm/socket.h"
#include "scratch_folder.h"

namespace cohort::comm {
namespace {

using nlohmann::json;
using namespace std::chrono_literals;

std::string packed(const json& value) {
  const std::vector<uint8_t> bytes = json::to_msgpack(value);
  return {bytes.begin(), bytes.end()};
}

Sampled sampled() { return {{{3, 4, {1, 2}}, {{{9}, {-0.25}, {7}, {true}, 1.5, true}}, {0.5}}}; }

TEST(Codec, WritesWhatAnotherMsgpackLibraryReads) {
  json expected = json::parse(R"(["Sampled", {"group": {
      "prompt": {"group": 3, "row": 4, "ids": [1, 2], "images": []}, "advantages": [0.5], "weight": 1,
      "completions": [{"ids": [9], "logprobs": [-0.25], "versions": [7], "mask": [true],
                       "entropy": 1.5, "stopped": true, "part": 0, "prompt": [],
                       "token_advantages": [], "images": []}]}}])");
  json& group = expected[1]["group"];
  group["prompt"]["experts"] = json::binary({});
  for (const char* name : {"experts", "prompt_experts"})
    group["completions"][0][name] = json::binary({});
  EXPECT_EQ(json::from_msgpack(encode(sampled())), expected);
  EXPECT_EQ(encode(decode(packed(expected))), encode(sampled()));
}

TEST(Codec, RefusesWrongNamesFieldsAndTypes) {
  for (const char* text :
       {R"(["Nothing", {}])", R"(["Publish", {}])", R"(["Publish", {"v": 1}])",
        R"(["Save", {"folder": 1}])", R"(["Stop", {"extra": 1}])", R"(["Hello"])", "7"}) {
    EXPECT_THROW(decode(packed(json::parse(text))), std::runtime_error) << text;
  }
}

TEST(Codec, RefusesAMessageCutAtAnyByteAndSurvivesDamage) {
  const std::string whole = encode(sampled());
  for (size_t size = 0; size < whole.size(); ++size) {
    EXPECT_THROW(decode(whole.substr(0, size)), std::runtime_error);
  }
  std::mt19937 random(1);
  int refused = 0;
  for (int trial = 0; trial < 2000; ++trial) {
    std::string damaged = whole;
    damaged[random() % whole.size()] = static_cast<char>(random());
    try {
      decode(damaged);
    } catch (const std::runtime_error&) {
      ++refused;
    }
  }
  EXPECT_GT(refused, 1000);
}

TEST(Sockets, CarryMessagesBothWaysAndNeverDropOneSilently) {
  const ScratchFolder folder;
  const std::string path = folder / "socket";
  std::optional<Router> router(ListenOptions{path});
  EXPECT_FALSE(router->receive(1ms));
  EXPECT_FALSE(router->send({"nobody", Stop{}}));
  Dealer dealer(path);
  dealer.send(StillWorking{});
  const std::string peer = router->receive(10s).value_or(Envelope()).peer;
  EXPECT_TRUE(router->probe(peer));
  EXPECT_TRUE(router->send({peer, Publish{5}}));
  router.reset();
  EXPECT_EQ(dealer.await<Publish>(10s).version, 5);
  EXPECT_THROW(dealer.receive(10s), Disconnected);
}

}  // namespace
}  // namespace cohort::comm
