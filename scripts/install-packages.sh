#!/usr/bin/env bash
# Installs the system packages that are missing, or prints the command that would.
# Usage: install-packages.sh PYTHON [test|fuzz]
set -euo pipefail

mapfile -t wanted < <(grep -h '^[a-z]' "$(dirname "$0")"/packages-{build,dev}.txt)
[[ -z ${2-} ]] || mapfile -t -O ${#wanted[@]} wanted < <(grep '^[a-z]' "$(dirname "$0")/packages-$2.txt")
probe='import ensurepip, os, sysconfig; os.stat(sysconfig.get_path("include") + "/Python.h")'
"$1" -c "$probe" 2>/dev/null || wanted+=(python3-dev python3-venv)

if ! command -v dpkg-query >/dev/null; then
  echo "This is not Debian or Ubuntu. Install this system's counterparts of: ${wanted[*]}" >&2
  exit 0 # They may well be there, and CMake names any that are not.
fi

installed=$(dpkg-query -W -f '${Package} ${db:Status-Status}\n' | sed -n 's/ installed$//p')
missing=()
for package in "${wanted[@]}"; do
  [[ $package == chromium* ]] && command -v chromium >/dev/null && continue # Ubuntu has only a snap.
  grep -qxF "$package" <<<"$installed" || missing+=("$package")
done
((${#missing[@]})) || exit 0

apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=120)
((EUID == 0)) || apt=(sudo "${apt[@]}")
echo "Installing system packages: ${missing[*]}"
"${apt[@]}" update || true # One unreachable source need not stop the install.
if ! "${apt[@]}" install -y --no-install-recommends "${missing[@]}" >/dev/null; then
  echo "error: cannot install the missing system packages" >&2
  echo "help: run this, then run make again:" >&2
  echo "  sudo apt-get update && sudo apt-get install ${missing[*]}" >&2
  exit 1
fi
