#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

namespace lockstep {

/// Who else is throwing the same error. After a local one, the other ranks may still be waiting.
enum class Reach : std::uint8_t { this_rank, all_ranks };

/// The base of all errors. One of just this type is a failure of the machine, of another rank, or
/// of the reference check.
class Error : public std::runtime_error {
 public:
  explicit Error(const std::string& message, Reach reach = Reach::this_rank)
      : std::runtime_error(message), reach_(reach) {}

  Reach reach() const { return reach_; }

 private:
  Reach reach_;
};

/// The caller is at fault. The call has changed nothing and launched nothing, except that in a
/// container of layers, those before the one that refuses have run.
class InputError : public Error {
 public:
  using Error::Error;
};

/// An option has a value that it cannot have.
class OptionError : public InputError {
 public:
  using InputError::InputError;

  /// Its name, such as "beta1" or "loss_scaling.initial".
  std::string option() const;
};

/// A tensor is null, undersized, misaligned, not dense, read-only, of an unusable type or shape, or
/// overlaps another.
class TensorError : public InputError {
 public:
  using InputError::InputError;
};

/// Shapes, types or counts that must agree do not, on one rank or between ranks.
class MismatchError : public InputError {
 public:
  using InputError::InputError;
};

/// A device cannot be had, or memory or a stream belongs to another.
class DeviceError : public InputError {
 public:
  using InputError::InputError;
};

/// Moments, masters or counts do not fit the tensors that they are for, or a checkpoint is of
/// another model or a later release.
class StateError : public InputError {
 public:
  using InputError::InputError;
};

/// A checkpoint is missing or damaged. The message names the file.
class CheckpointError : public InputError {
 public:
  using InputError::InputError;
};

/// What was asked for would not fit in memory.
class MemoryError : public InputError {
 public:
  using InputError::InputError;
};

/// A call comes out of turn, such as backward before a training forward pass.
class UsageError : public InputError {
 public:
  using InputError::InputError;
};

/// One more update would take a count past 2^64 - 1.
class StepOverflowError : public InputError {
 public:
  using InputError::InputError;
};

}  // namespace lockstep
