#!/usr/bin/env bash
# Sets up a virtual environment in .venv, then runs one job in it.
set -euo pipefail

print_usage() {
  cat <<'USAGE'
usage: bash reproduce.sh [JOB] [ARGUMENTS]

  (no job)                         the paper's experiments on all three data sets, into runs/report
  smallnorb, emnist, faces, fgnet  the same on one; add --help for the arguments
  drift                            gas, CoverType and rotated MNIST, into runs/report/drift.md
  demo                             train on the built-in synthetic glyphs; arguments go to cda.py
  test                             run the tests; arguments go to pytest (-m '' adds the slow ones)
  gpu                              the CUDA tests and timings, into runs/gpu.md; installs nothing
  setup                            only create the environment

PYTHON names the interpreter to start from (default: python3).
USAGE
}

job=${1:-}
case $job in
  demo | test | smallnorb | emnist | faces | fgnet | drift | gpu | setup) shift ;;
  -h | --help) print_usage; exit ;;
  "" | --*) job=all ;;
  *) print_usage >&2; exit 2 ;;
esac

root=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
venv=$root/.venv
case $OSTYPE in
  msys* | cygwin*) python=$venv/Scripts/python.exe ;; # Git Bash, on Windows
  *) python=$venv/bin/python ;;
esac

if [[ $job == gpu ]]; then # a GPU machine often has its own torch, and no network
  [[ -z ${PYTHON:-} && -e $venv/requirements.txt ]] || python=${PYTHON:-python3}
# The copy of requirements.txt is written last, so an interrupted setup is repeated.
elif ! cmp -s "$root/requirements.txt" "$venv/requirements.txt"; then
  "${PYTHON:-python3}" -c 'import sys; sys.version_info >= (3, 11) or sys.exit("needs Python 3.11 or newer; name one with PYTHON=...")'
  "${PYTHON:-python3}" -m venv "$venv"
  "$python" -m pip install --requirement "$root/requirements.txt"
  cp "$root/requirements.txt" "$venv/requirements.txt"
fi

case $job in
  demo) "$python" "$root/cda.py" "$@" ;;
  test) cd "$root" && OMP_NUM_THREADS=1 "$python" -m pytest -n logical --maxprocesses 4 "$@" ;;
  setup) ;;
  gpu)
    export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1
    "$python" -c 'import sys, torch; torch.cuda.is_available() or sys.exit("torch finds no CUDA device")'
    mkdir -p runs
    {
      status=passed
      printf '# GPU check\n\n```text\n'
      (cd "$root" && OMP_NUM_THREADS=1 timeout 220 "$python" -m pytest -q --tb=line --disable-warnings \
        -n logical --maxprocesses 8 -m "" -k "cuda or gpu" "$@") || status=FAILED
      printf '```\n\n'
      timeout 240 "$python" -P -m harness.speed --device cuda GPU || status=FAILED
      printf '\nThe check %s, in %s s.\n' "$status" "$SECONDS"
      [[ $status == passed ]]
    } 2>&1 | tee runs/gpu.md
    ;;
  drift)
    PYTHONPATH=$root exec "$python" -P -m harness.sweep --seeds 0 1 2 \
      --datasets gas covertype mnist-gradual mnist-bands --methods source-only cda trajectory "$@"
    ;;
  *)
    if [[ ! -d $root/harness ]]; then # beside only cda.py and data.py: one split of each data set
      [[ $job == all ]] && datasets=(smallnorb emnist) || datasets=("$job")
      for dataset in "${datasets[@]}"; do
        for method in source-only cda; do
          echo "$method on $dataset"
          "$python" "$root/cda.py" --dataset "$dataset" --method "$method" "$@"
        done
      done
      exit
    fi
    [[ $job == all ]] || set -- --datasets "$job" "$@"
    PYTHONPATH=$root exec "$python" -P -m harness.reproduce "$@"
    ;;
esac
