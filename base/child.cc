#include "base/child.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <fmt/format.h>
#include <csignal>
#include <system_error>
#include <thread>

namespace cohort {
namespace {

using namespace std::chrono_literals;

std::vector<std::string> environment_with(const std::map<std::string, std::string>& variables) {
  std::vector<std::string> entries;
  for (char* const* entry = environ; *entry != nullptr; ++entry) {
    const std::string text = *entry;
    if (!variables.contains(text.substr(0, text.find('=')))) entries.push_back(text);
  }
  for (const auto& [name, value] : variables) entries.push_back(fmt::format("{}={}", name, value));
  return entries;
}

std::vector<char*> pointers_to(std::vector<std::string>& strings) {
  std::vector<char*> pointers(strings.size() + 1);
  for (size_t i = 0; i < strings.size(); ++i) pointers[i] = strings[i].data();
  return pointers;
}

pid_t spawn(std::vector<std::string> command, std::vector<std::string> environment,
            Child::Output output) {
  const std::vector<char*> arguments = pointers_to(command);
  const std::vector<char*> entries = pointers_to(environment);
  // A rebuild may have replaced this program's file since it started.
  const char* program = command[0] == Child::own_program() ? "/proc/self/exe" : arguments[0];
  const pid_t parent = getpid();
  const pid_t pid = fork();
  if (pid < 0) throw std::system_error(errno, std::generic_category(), "Could not start a process");
  if (pid > 0) return pid;

  // Other threads may have held locks at the fork, so only system calls follow.
  setsid();
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
  if (output == Child::Output::kToErrors) dup2(STDERR_FILENO, STDOUT_FILENO);
  if (getppid() == parent) execve(program, arguments.data(), entries.data());
  _exit(127);
}

/// Returns how a child has ended, without reaping it, so that its pid cannot pass to another
/// process before the destructor runs.
siginfo_t peek_at(pid_t child) {
  siginfo_t info{};
  waitid(P_PID, child, &info, WEXITED | WNOHANG | WNOWAIT);
  return info;
}

}  // namespace

Child::Child(std::vector<std::string> command, const std::map<std::string, std::string>& variables,
             Output output)
    : pid_(spawn(std::move(command), environment_with(variables), output)) {}

std::string Child::own_program() { return program_invocation_name; }

Child::~Child() {
  kill(pid_, SIGKILL);  // it may not have made its process group yet
  kill(-pid_, SIGKILL);
  if (ending(10s)) waitpid(pid_, nullptr, 0);
}

std::optional<std::string> Child::ending(std::chrono::milliseconds timeout) const {
  const auto deadline = std::chrono::steady_clock::now() + timeout;
  while (true) {
    if (const siginfo_t info = peek_at(pid_); info.si_pid != 0) {
      if (info.si_code == CLD_EXITED) return fmt::format("exited with status {}", info.si_status);
      return fmt::format("was killed by signal {}{}", info.si_status,
                         info.si_status == SIGKILL ? ", perhaps for lack of memory" : "");
    }
    if (std::chrono::steady_clock::now() >= deadline) return {};
    std::this_thread::sleep_for(5ms);
  }
}

std::optional<int> Child::exit_status() const {
  const siginfo_t info = peek_at(pid_);
  if (info.si_pid == 0 || info.si_code != CLD_EXITED) return {};
  return info.si_status;
}

void Child::signal(int number) const { kill(pid_, number); }

Seconds Child::stopped_for() {
  siginfo_t info{};
  waitid(P_PID, pid_, &info, WSTOPPED | WCONTINUED | WNOHANG);  // reports each change once
  if (info.si_pid != 0)
    stopped_ = info.si_code == CLD_CONTINUED ? std::nullopt : std::optional(WaitTimer());
  return stopped_ ? (*stopped_)() : Seconds();
}

void exec_program(std::vector<std::string> command,
                  const std::map<std::string, std::string>& variables) {
  std::vector<std::string> environment = environment_with(variables);
  execve(command[0].c_str(), pointers_to(command).data(), pointers_to(environment).data());
  throw std::system_error(errno, std::generic_category(), "Could not start " + command[0]);
}

}  // namespace cohort
