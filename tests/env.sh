# shellcheck shell=bash
# Source this to install what the tests and benchmarks lack, and to put it on the path: pinned Python
# packages, Postgres, SeaweedFS, Azurite, PgBouncer and Chromium. It needs python3, curl, node and, the first time,
# micromamba and npm.

statehouse_cache="${XDG_CACHE_HOME:-$HOME/.cache}/statehouse"

statehouse_install_python() {
    local requirements tools="$statehouse_cache/tools" venv="$statehouse_cache/venv"
    requirements="$(dirname "${BASH_SOURCE[0]}")/requirements.txt"
    cmp -s "$requirements" "$venv/requirements.txt" && return
    if [[ ! -x "$tools/bin/uv" ]]; then
        python3 -m venv "$tools" && "$tools/bin/pip" install --quiet uv==0.13.15 || return
    fi
    [[ -x "$venv/bin/python" ]] || "$tools/bin/uv" venv --quiet --python "$tools/bin/python" "$venv" || return
    UV_SYSTEM_CERTS=1 "$tools/bin/uv" pip install --python "$venv/bin/python" --requirements "$requirements" &&
        cp "$requirements" "$venv/requirements.txt"
}

statehouse_install_servers() {
    local servers="$statehouse_cache/servers" postgres=18.6 seaweedfs=4.18
    if ! command -v micromamba >/dev/null; then
        echo "The tests get Postgres and SeaweedFS through micromamba. Install it, put it on PATH, and run this again." >&2
        return 1
    fi
    compgen -G "$servers/conda-meta/postgresql-$postgres-*" >/dev/null &&
        compgen -G "$servers/conda-meta/seaweedfs-$seaweedfs-*" >/dev/null && return
    micromamba create --quiet --yes --prefix "$servers" --channel conda-forge \
        "postgresql=$postgres" "seaweedfs=$seaweedfs"
}

statehouse_install_azurite() {
    local azurite="$statehouse_cache/azurite" version=3.35.0
    grep -qs "\"version\": \"$version\"" "$azurite/node_modules/azurite/package.json" && return
    npm install --silent --no-audit --no-fund --ignore-scripts --prefix "$azurite" "azurite@$version" && return
    echo "The tests get Azurite through npm. Install Node.js, and run this again." >&2
    return 1
}

# Installs the Debian package of each of these commands that is missing.
statehouse_install_debian() {
    local name missing=() as_root=()
    for name in "$@"; do
        command -v "$name" >/dev/null || missing+=("$name")
    done
    ((${#missing[@]})) || return 0
    ((EUID == 0)) || as_root=(sudo)
    "${as_root[@]}" apt-get update -qq &&
        "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${missing[@]}" &&
        return
    echo "The tests need these on PATH: ${missing[*]}. Install them, and run this again." >&2
    return 1
}

# Side by side, since they mostly wait for downloads. The last may ask for a password.
statehouse_install() (
    local part job jobs=() status=0
    for part in servers python azurite; do
        "statehouse_install_$part" &
        jobs+=("$!")
    done
    statehouse_install_debian chromium pgbouncer || status=1
    for job in "${jobs[@]}"; do
        wait "$job" || status=1
    done
    return "$status"
)

export PATH="$PATH:/usr/sbin"
statehouse_install || return

export PATH="$statehouse_cache/venv/bin:$PATH"
export LIBTORCH_USE_PYTORCH=1
LD_LIBRARY_PATH="$(python -c 'import sysconfig; print(sysconfig.get_path("platlib"))')/torch/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
export LD_LIBRARY_PATH
export HF_HUB_DISABLE_TELEMETRY=1
# Or every Python process would compile torch and transformers again.
unset PYTHONDONTWRITEBYTECODE
