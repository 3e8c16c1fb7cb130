#include "comm/socket.h"

#include <cerrno>
#include <format>
#include <vector>
#include <zmq_addon.hpp>

#include "comm/codec.h"

namespace cohort::comm {
namespace {

zmq::socket_t open(zmq::context_t& context, zmq::socket_type type) {
  zmq::socket_t socket(context, type);
  socket.set(zmq::sockopt::maxmsgsize, kMaxMessageBytes);
  socket.set(zmq::sockopt::linger, 1000);
  // With no limit a send never waits. The schedule bounds the queues at one batch.
  socket.set(zmq::sockopt::sndhwm, 0);
  return socket;
}

/// Returns `count` frames, or none if nothing came.
std::vector<zmq::message_t> receive_frames(zmq::socket_t& socket, size_t count,
                                           std::chrono::milliseconds timeout) {
  std::vector<zmq::message_t> frames;
  socket.set(zmq::sockopt::rcvtimeo, static_cast<int>(timeout.count()));
  try {
    if (zmq::recv_multipart(socket, std::back_inserter(frames)).value_or(count) != count) {
      throw std::runtime_error("A message with the wrong number of frames arrived.");
    }
  } catch (const zmq::error_t& error) {
    if (error.num() != EINTR) throw;
    frames.clear();
  }
  return frames;
}

}  // namespace

Router::Router(const std::string& address) : socket_(open(context_, zmq::socket_type::router)) {
  socket_.set(zmq::sockopt::router_mandatory, true);
  socket_.bind(address);
}

void Router::send(const Envelope& envelope) {
  const std::string bytes = encode(envelope.message);
  try {
    socket_.send(zmq::buffer(envelope.peer), zmq::send_flags::sndmore);
    socket_.send(zmq::buffer(bytes));
  } catch (const zmq::error_t& error) {
    throw std::runtime_error(std::format("Could not reach {} ({}).", envelope.peer, error.what()));
  }
}

std::optional<Envelope> Router::receive(std::chrono::milliseconds timeout) {
  const auto frames = receive_frames(socket_, 2, timeout);
  if (frames.empty()) return {};
  return Envelope{frames[0].to_string(), decode(frames[1].to_string_view())};
}

Dealer::Dealer(const std::string& address, const std::string& name)
    : socket_(open(context_, zmq::socket_type::dealer)) {
  socket_.set(zmq::sockopt::routing_id, name);
  socket_.connect(address);
  send(Hello{});
}

void Dealer::send(const Message& message) {
  const std::string bytes = encode(message);
  socket_.send(zmq::buffer(bytes));
}

std::optional<Message> Dealer::receive(std::chrono::milliseconds timeout) {
  const auto frames = receive_frames(socket_, 1, timeout);
  if (frames.empty()) return {};
  return decode(frames[0].to_string_view());
}

}  // namespace cohort::comm
