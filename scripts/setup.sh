# Sourced by the other scripts. Puts everything it installs with pip under build/.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# The releases of torch that are tested with a route, shim or pluggable, one a line.
torches_with() { awk "/^[0-9].* $1/ { print \$1 }" python/tessalloc/_adapters/torch/versions.txt; }
mapfile -t SHIM_TORCHES < <(torches_with shim)
NEWEST_TORCH=${SHIM_TORCHES[-1]}
OLDEST_TORCH=${SHIM_TORCHES[0]}  # that has a shim
# The last patch of each minor version between those two.
mapfile -t TORCHES_BETWEEN < <(torches_with shim | tac | sort -uV -t. -k1,2 | sed '1d;$d')
PLUGGABLE_TORCH=2.5.1
ORIGINAL_PATH=$PATH
export PYTHONPATH=$PWD:$PWD/tests PIP_DISABLE_PIP_VERSION_CHECK=1
unset PYTHONDONTWRITEBYTECODE  # or each of hundreds of processes compiles torch anew

# Installs those Debian packages that are missing. Elsewhere they are left to the user.
need_packages() {
  command -v dpkg-query >/dev/null || return 0
  local missing=() package sudo=()
  for package in "$@"; do
    [[ $(dpkg-query -W -f '${Status}' "$package" 2>/dev/null) == *"ok installed" ]] ||
      missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  ((EUID == 0)) || sudo=(sudo)
  echo "installing ${missing[*]}" >&2
  "${sudo[@]}" apt-get update -qq
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "${missing[@]}"
}

# Debian and Ubuntu keep jemalloc's release archive beside their own package. That serves machines
# which reach nothing but a package mirror. The build checks its hash, or else downloads it itself.
supply_jemalloc() {
  local archive=$PWD/build/jemalloc-5.3.0.tar.bz2 package
  if [[ ! -f $archive ]] && command -v apt-get >/dev/null; then
    need_packages libjemalloc2  # which also fetches the package lists
    package=$(apt-get download --print-uris libjemalloc2 2>/dev/null | cut -d"'" -f2) || true
    mkdir -p build
    /usr/lib/apt/apt-helper download-file "${package%/*}/jemalloc_5.3.0.orig.tar.bz2" \
      "$archive.partial" >/dev/null 2>&1 && mv "$archive.partial" "$archive"
  fi
  [[ ! -f $archive ]] || export TESSALLOC_JEMALLOC_ARCHIVE=${TESSALLOC_JEMALLOC_ARCHIVE:-$archive}
}

# Makes an environment with this version of torch and any further packages.
install_torch() {
  local version=$1 venv=$PWD/build/venv-$1
  shift
  PATH=$ORIGINAL_PATH
  need_packages g++ make git
  python3 -c 'import ensurepip' 2>/dev/null || need_packages python3-venv
  if [[ ! -x $venv/bin/pip ]]; then
    echo "setting up torch $version in build/ (a download of some GiB)" >&2
    python3 -m venv "$venv"
  fi
  "$venv/bin/pip" install -q --no-compile "torch==$version" numpy filelock plotly psutil tqdm \
    cmake ninja scikit-build-core "$@"
}

# Does the same, activates the environment, and installs this checkout in it.
# TESSALLOC_WHEEL names a wheel of the checkout, which saves building it.
use_torch() {
  install_torch "$@"
  export PATH=$PWD/build/venv-$1/bin:$PATH TESSALLOC_CACHE_DIR=$PWD/build/shims
  supply_jemalloc
  pip install -q --no-build-isolation --no-deps --force-reinstall \
    --config-settings=build-dir=build/wheel "${TESSALLOC_WHEEL:-.}"
}

install_rmm() { pip install -q --no-deps librmm-cu12==24.12.1; }

# configure FOLDER [CMAKE OPTIONS]
configure() {
  cmake -S . -B "$1" -G Ninja --log-level=WARNING -DTESSALLOC_WERROR=ON \
    -DTESSALLOC_PYTHON="$(command -v python)" "${@:2}"
}
