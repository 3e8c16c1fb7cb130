#include "comm/socket.h"

#include <fmt/format.h>
#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <thread>
#include <vector>
#include <zmq_addon.hpp>

#include "base/errors.h"

namespace cohort::comm {
namespace {

using namespace std::chrono_literals;
using Frames = std::vector<zmq::message_t>;

constexpr const char* kMonitor = "inproc://monitor";
constexpr int kLingerMs = 1000;

/// Repeats a ZeroMQ call that a signal interrupted. Such a call has done nothing.
auto retry_on_eintr(const auto& call) {
  while (true) {
    try {
      return call();
    } catch (const zmq::error_t& error) {
      if (error.num() != EINTR) throw;
    }
  }
}

std::string tcp_address(const HostPort& place) {
  return fmt::format("tcp://{}:{}", resolve_host(place.host), place.port);
}

zmq::socket_t open(zmq::context_t& context, zmq::socket_type type) {
  zmq::socket_t socket(context, type);
  socket.set(zmq::sockopt::maxmsgsize, kMaxMessageBytes);
  socket.set(zmq::sockopt::linger, kLingerMs);
  // With no limits a send never waits, and a busy peer still reads heartbeats. The schedule bounds
  // the queues.
  socket.set(zmq::sockopt::sndhwm, 0);
  socket.set(zmq::sockopt::rcvhwm, 0);
  return socket;
}

void send_heartbeats(zmq::socket_t& socket, Seconds timeout) {
  const auto whole = static_cast<int>(in_milliseconds(timeout).count());
  socket.set(zmq::sockopt::heartbeat_ivl, std::clamp(whole / 5, 1, 1000));
  socket.set(zmq::sockopt::heartbeat_timeout, whole);
}

/// Returns the frames of the next message, or none if no message is waiting.
Frames take_frames(zmq::socket_t& socket) {
  Frames frames;
  while (frames.empty() || frames.back().more()) {
    zmq::message_t frame;
    if (!retry_on_eintr([&] { return socket.recv(frame, zmq::recv_flags::dontwait); })) break;
    frames.push_back(std::move(frame));
  }
  return frames;
}

/// Waits for a message, the timeout or a signal.
void wait_for(std::vector<zmq::pollitem_t> sockets, Seconds timeout) {
  for (zmq::pollitem_t& item : sockets) item.events = ZMQ_POLLIN;
  zmq_poll(sockets.data(), static_cast<int>(sockets.size()),
           std::max<int64_t>(0, in_milliseconds(timeout).count()));
}

}  // namespace

/// Answers ZeroMQ's authentication requests (ZAP), and accepts only clients with the run's key.
/// Without a handler, CURVE accepts whoever knows the server's public key.
class Router::ZapHandler {
 public:
  ZapHandler(zmq::context_t& context, const CurveKey& key)
      : context_(context), socket_(context, zmq::socket_type::rep), admitted_(32, '\0') {
    zmq_z85_decode(reinterpret_cast<uint8_t*>(admitted_.data()), key.public_key().c_str());
    socket_.set(zmq::sockopt::linger, 0);
    socket_.bind("inproc://zeromq.zap.01");
    thread_ = std::jthread([this] { answer_until_shutdown(); });
  }
  ZapHandler(const ZapHandler&) = delete;
  ZapHandler& operator=(const ZapHandler&) = delete;
  ~ZapHandler() { context_.shutdown(); }

 private:
  void answer_until_shutdown() {
    constexpr size_t kRequestId = 1;
    constexpr size_t kClientKey = 6;
    try {
      while (true) {
        wait_for({{socket_}}, 1h);
        const Frames request = take_frames(socket_);
        if (request.empty()) continue;
        const bool admits =
            request.size() > kClientKey && request[kClientKey].to_string_view() == admitted_;
        const std::array<std::string_view, 6> reply = {"1.0", request[kRequestId].to_string_view(),
                                                       admits ? "200" : "400"};
        for (const std::string_view& frame : reply) {
          const auto flags =
              &frame == &reply.back() ? zmq::send_flags::none : zmq::send_flags::sndmore;
          retry_on_eintr([&] { return socket_.send(zmq::buffer(frame), flags); });
        }
      }
    } catch (const zmq::error_t& error) {
      if (error.num() != ETERM) throw;
    }
  }

  zmq::context_t& context_;
  zmq::socket_t socket_;
  std::string admitted_;
  std::jthread thread_;
};

Router::Router(const ListenOptions& listening) : socket_(open(context_, zmq::socket_type::router)) {
  socket_.set(zmq::sockopt::router_mandatory, true);
  send_heartbeats(socket_, listening.heartbeat_timeout);
  socket_.bind("ipc://" + listening.path);
  if (!listening.tcp) return;

  // An address keeps the options that it was bound with, so these leave the local one alone.
  const auto& [place, key] = *listening.tcp;
  zap_handler_ = std::make_unique<ZapHandler>(context_, key);
  socket_.set(zmq::sockopt::maxmsgsize, listening.max_bytes);
  socket_.set(zmq::sockopt::zap_domain, "cohort");
  socket_.set(zmq::sockopt::curve_server, true);
  socket_.set(zmq::sockopt::curve_secretkey, key.secret());
  try {
    socket_.bind(tcp_address(place));
  } catch (const zmq::error_t& error) {
    throw BadInput(fmt::format(
        "Could not listen at {} ({}). Set listen to a free port on an address of this machine.",
        place.text(), error.what()));
  }
  const std::string bound = socket_.get(zmq::sockopt::last_endpoint);
  port_ = std::stoi(bound.substr(bound.rfind(':') + 1));
}

Router::~Router() = default;

bool Router::send(const Envelope& envelope) {
  return send_frame(envelope.peer, encode(envelope.message));
}

bool Router::send_frame(const std::string& peer, std::string_view bytes) {
  using enum zmq::send_flags;
  try {
    return retry_on_eintr([&] { return socket_.send(zmq::buffer(peer), sndmore | dontwait); }) &&
           retry_on_eintr([&] { return socket_.send(zmq::buffer(bytes), dontwait); });
  } catch (const zmq::error_t& error) {
    if (error.num() != EHOSTUNREACH) throw;
    return false;
  }
}

std::optional<Envelope> Router::receive(Seconds timeout) {
  wait_for({{socket_}}, timeout);
  const Frames frames = take_frames(socket_);
  if (frames.empty()) return {};
  Envelope envelope{frames[0].to_string()};
  try {
    envelope.message = decode(frames.size() == 2 ? frames[1].to_string_view() : "");
  } catch (const std::runtime_error& error) {
    envelope.message = Failure{.text = error.what()};
  }
  return envelope;
}

Dealer::Dealer(const Endpoint& endpoint, std::optional<Seconds> silence_timeout)
    : socket_(open(context_, zmq::socket_type::dealer)),
      monitor_(open(context_, zmq::socket_type::pair)),
      silence_timeout_(silence_timeout) {
  const TcpEndpoint* tcp = std::get_if<TcpEndpoint>(&endpoint);
  const std::string address =
      tcp != nullptr ? tcp_address(tcp->place) : "ipc://" + std::get<std::string>(endpoint);
  if (tcp != nullptr) {
    socket_.set(zmq::sockopt::curve_serverkey, tcp->key.public_key());
    socket_.set(zmq::sockopt::curve_publickey, tcp->key.public_key());
    socket_.set(zmq::sockopt::curve_secretkey, tcp->key.secret());
  }
  if (silence_timeout) send_heartbeats(socket_, *silence_timeout);
  zmq_socket_monitor(socket_.handle(), kMonitor,
                     ZMQ_EVENT_HANDSHAKE_SUCCEEDED | ZMQ_EVENT_DISCONNECTED);
  retry_on_eintr([&] { monitor_.connect(kMonitor); });
  retry_on_eintr([&] { socket_.connect(address); });
}

Dealer::~Dealer() {
  zmq_socket_monitor(socket_.handle(), nullptr, 0);  // an event that nobody reads would block
  const int linger = admitted_ && !ended_ ? kLingerMs : 0;
  zmq_setsockopt(socket_.handle(), ZMQ_LINGER, &linger, sizeof linger);
}

void Dealer::send(const Message& message) {
  const std::string bytes = encode(message);
  // It fails only when the connection has ended, which receive() reports.
  retry_on_eintr([&] { return socket_.send(zmq::buffer(bytes), zmq::send_flags::dontwait); });
}

void Dealer::read_monitor_events() {
  for (Frames frames; !ended_ && !(frames = take_frames(monitor_)).empty();) {
    uint16_t event = 0;
    std::memcpy(&event, frames[0].data(), sizeof event);
    if (event == ZMQ_EVENT_DISCONNECTED) {
      ended_ = true;
    } else {
      admitted_ = true;
    }
    if (ended_) wait_for({{socket_}}, 50ms);  // the event may overtake the last message
  }
}

std::optional<Message> Dealer::receive(Seconds timeout) {
  for (const auto began = Clock::now();;) {
    read_monitor_events();
    if (const Frames frames = take_frames(socket_); !frames.empty()) {
      if (frames[0].empty()) continue;  // a probe
      return decode(frames[0].to_string_view());
    }
    if (ended_) throw Disconnected(!admitted_);
    if (!admitted_ && silence_timeout_ && Clock::now() - began_ > *silence_timeout_)
      throw Disconnected(false);
    const Seconds left = timeout - (Clock::now() - began);
    if (left <= 0s) return {};
    wait_for({{socket_}, {monitor_}}, left);
  }
}

}  // namespace cohort::comm
