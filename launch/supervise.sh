# shellcheck shell=bash
# The part of launch/run that stays beside mpirun: it passes signals on, and restarts a failed job.
# `lockstep train` tells it what it needs in lines on stderr that start with "lockstep-event:".

: "${early_signal?}" "${entries?}" "${options?}" "${restarts?}" "${min_ranks?}" "${host_timeout?}"
job=''            # mpirun, while it runs
is_training=false # Only train saves on a signal
is_ready=false    # Its ranks have their handlers
unsent=''         # The signal that they have yet to get
asked_to_stop='' terminated_at=0
log=''         # Known once a job has found --out usable
is_final=false # A restart would write where it must not, or train on changed data
suspects=()

kill_job() {
  local children=()
  [[ -n $job ]] || return 0
  # Its ranks on this host, and its ssh processes.
  read -ra children 2>/dev/null <"/proc/$job/task/$job/children" || true
  kill -KILL "$job" "${children[@]}" 2>/dev/null || true
}

send_signal() {
  if [[ -n $unsent && -n $job ]] && $is_ready; then kill "-$unsent" "$job" 2>/dev/null || true; unsent=''; fi
}

on_signal() {
  local now=${EPOCHREALTIME//[!0-9]/}
  asked_to_stop=$1 unsent=$1
  if [[ $1 != USR1 ]]; then
    # `timeout` sends its signal twice within a moment, and Slurm its SIGTERM at any distance.
    if ((terminated_at > 0 && now - terminated_at > 50000)) && [[ $1 == INT || ! -v SLURM_JOB_ID ]]; then
      kill_job
    fi
    ((terminated_at > 0)) || terminated_at=$now
    # mpirun would kill the ranks within a second of the signal itself, but passes these on.
    if $is_training; then unsent=$([[ $1 == TERM ]] && echo USR2 || echo ALRM); else unsent=TERM; fi
  fi
  send_signal
}

take_line() {
  case $1 in
    'lockstep-event: ready'*) is_ready=true && send_signal ;;
    'lockstep-event: final'*) is_final=true ;;
    'lockstep-event: log '*) log=${1#*log } ;;
    'lockstep-event: suspect '*) suspects+=("${1#*suspect }") ;;
    *) printf '%s\n' "$1" >&2 || true ;;
  esac
}

# Wakes follow_job while process $1 lives, and then says so: a daemon of it may keep the pipe open.
# `read -t` cannot do that, since its time-out may drop a line's end, or cut a signal's trap short.
tick_beside() {
  local silent
  trap '' USR1 TERM INT
  exec {silent}<> <(:)
  while kill -0 "$1" 2>/dev/null; do
    read -r -t 0.1 -u "$silent" || echo 'lockstep-event: tick' || return 0
  done
  echo 'lockstep-event: end'
}

# Passes mpirun's stderr on, until it ends. It may outlive a failed job: it waits for the daemon of a
# host that is cut off for as long as TCP tries, and can hang for good if a rank dies as it connects.
follow_job() {
  local line='' part deadline=0
  while IFS= read -r -u "$1" part; do
    line+=$part
    case $line in
      *'lockstep-event: end') line=${line%'lockstep-event: end'} && break ;;
      *'lockstep-event: tick') line=${line%'lockstep-event: tick'} ;;
      *)
        take_line "$line"
        if [[ $line == *"lockstep: error"*"gave up after"* && ${entries[0]} != :* ]]; then
          ((deadline != 0 && deadline < SECONDS + 5)) || deadline=$((SECONDS + 5))
        elif [[ $line == *"lockstep: error"* || $line == *"the job has been aborted"* ]]; then
          ((deadline != 0)) || deadline=$((SECONDS + host_timeout))
        fi
        line=''
        ;;
    esac
    if ((deadline > 0 && SECONDS >= deadline)); then
      say "ending mpirun, which has outlived the job"
      kill_job && deadline=-1
    fi
  done
  printf %s "$line" >&2 || true
}

ranks_of() {
  local entry count=0
  for entry; do count=$((count + ${entry##*:})); done
  echo "$count"
}

# run_job COMMAND...: on the hosts in `present`, and leaves its status in `status`.
run_job() {
  local placement=(-np "$(ranks_of "${present[@]}")") shield=() errors
  [[ ${present[0]} == :* ]] || placement+=(--host "$(IFS=, && echo "${present[*]}")")
  is_ready=true suspects=()
  if $is_training; then
    # A terminal and a scheduler signal every process. mpirun unblocks these for the ranks.
    shield=(env '--block-signal=TERM,INT' LOCKSTEP_SUPERVISED=1) is_ready=false
    placement+=(-x LOCKSTEP_SUPERVISED)
  fi
  exec {errors}< <(
    job=$BASHPID
    (tick_beside "$job" {input}<&- {output}>&- 2>/dev/null &)
    exec setpriv --pdeathsig KILL "${shield[@]}" \
      mpirun "${placement[@]}" "${options[@]}" "$@" 2>&1 >&"$output" <&"$input"
  )
  job=$!
  follow_job "$errors"
  exec {errors}<&-
  while kill -0 "$job" 2>/dev/null; do wait "$job" || true; done # A signal ends a wait early.
  status=0
  wait "$job" || status=$?
  job=''
}

# Prints the entry, if its host answers and no audit has named it.
probe_host() {
  local name=$HOSTNAME suspect
  if [[ $1 != :* ]]; then
    name=$(timeout --signal=KILL "$host_timeout" mpirun -np 1 --host "${1%:*}" "${options[@]}" \
      sh -c "printf 'host: ' && uname -n" </dev/null 2>/dev/null | sed -n 's/^host: //p') || true
  fi
  [[ -n $name ]] || { say "${1%:*} does not answer, and is left out" && return; }
  for suspect in "${voted_out[@]}"; do
    [[ ${suspect%%.*} != "${name%%.*}" ]] || { say "$name failed an audit, and is left out" && return; }
  done
  echo "$1"
}

# Sets `present`. A host that was lost is asked again each time.
find_hosts() {
  local entry answers
  answers=$(for entry in "${entries[@]}"; do probe_host "$entry" & done; wait)
  present=()
  for entry in "${entries[@]}"; do
    [[ $'\n'$answers$'\n' != *$'\n'$entry$'\n'* ]] || present+=("$entry")
  done
}

last_logged_step() {
  [[ -d ${log%/*} ]] || return 0
  tail -n 2 "$log" 2>/dev/null | grep -o '^{"step":[0-9]*,' | tail -n 1 | tr -dc 0-9 | grep . || echo 0
}

supervise() {
  local present=("${entries[@]}") voted_out=() input output status restart step place last_place=''
  [[ ${2-} != train ]] || is_training=true
  exec {input}<&0 {output}>&1
  trap 'on_signal USR1' USR1
  trap 'on_signal TERM' TERM
  trap 'on_signal INT' INT
  trap : PIPE
  if [[ -n $early_signal ]]; then
    $is_training || exit 1
    on_signal "$early_signal"
  fi
  for ((restart = 1; ; ++restart)); do
    run_job "$@" ${log:+--resume}
    # Trying again cannot mend bad input, which has the status 2.
    if ((status == 0 || status == 2 || restart > restarts)) || [[ -n $asked_to_stop ]] || $is_final; then
      exit "$status"
    fi

    voted_out+=("${suspects[@]}")
    step=$(last_logged_step) place="$step ${present[*]}"
    find_hosts
    [[ -z $asked_to_stop ]] || exit "$status"
    if (($(ranks_of "${present[@]}") < min_ranks)); then
      say "no restart, since $(ranks_of "${present[@]}") ranks are left, and --min-ranks is $min_ranks"
      exit "$status"
    elif [[ -n $step && $place == "$last_place" && $place == "$step ${present[*]}" ]]; then
      say "no restart, since the job has failed twice after step $step"
      exit "$status"
    fi
    last_place=$place
    say "the job ended with status $status; restart $restart of $restarts, on $(ranks_of "${present[@]}") ranks"
  done
}
