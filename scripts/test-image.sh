#!/usr/bin/env bash
# Build the image with no Docker engine and no image registry, then train in it: one container is the seed of a run
# on loopback, and another joins it. Needs root, buildah and debootstrap.
#
#   scripts/test-image.sh [--build-only]
#
# VARIANT          cpu (default) or cuda
# TORCH_INDEX_URL  PyTorch's CPU index; the cpu variant needs it, or a wheel in PIP_FIND_LINKS
# PIP_INDEX_URL, PIP_FIND_LINKS, PIP_CERT   passed on to pip; those that are paths are mounted into the build
# DEBIAN_MIRROR    for debootstrap, instead of its default
# STORAGE_DRIVER   vfs (default), or the faster overlay where the file system allows it
# IMAGE_CACHE      a folder that keeps the base between runs; by default everything is deleted at the end
set -euo pipefail
cd "$(dirname "$0")/.."

fail() { echo "test-image: $*" >&2; exit 1; }
case "${1:-}" in "" | --build-only) ;; *) fail "usage: $0 [--build-only]" ;; esac
[ "$(id -u)" = 0 ] || fail "debootstrap and chroot need root"
for tool in buildah debootstrap; do
    command -v "$tool" >/dev/null || fail "$tool is missing: apt-get install buildah debootstrap"
done

work=$(mktemp -d)
cache=${IMAGE_CACHE:-$work}
seed_job=
# A store of our own leaves the machine's images alone. vfs works on any file system.
buildah() { command buildah --root "$work/store" --runroot "$work/run" --storage-driver "${STORAGE_DRIVER:-vfs}" "$@"; }
inside() { buildah run --isolation chroot "$@"; }
cleanup() {
    if [ -n "$seed_job" ]; then
        touch "$work/shared/stop"
        wait "$seed_job" || true
    fi
    buildah rm --all >/dev/null || true
    if mountpoint -q "$work/store/overlay"; then umount "$work/store/overlay"; fi
    rm -rf --one-file-system "$work"
}
trap cleanup EXIT

if [ ! -f "$cache/base.tar" ]; then
    echo "== Making a base with debootstrap"
    debootstrap --variant=minbase bookworm "$work/rootfs" ${DEBIAN_MIRROR:+"$DEBIAN_MIRROR"} >"$work/base.log" \
        || { tail "$work/base.log"; fail "debootstrap failed"; }
    rm -f "$work"/rootfs/var/cache/apt/archives/*.deb
    mkdir -p "$cache"
    tar -C "$work/rootfs" -cf "$cache/base.part" .
    mv "$cache/base.part" "$cache/base.tar"
fi
base=$(buildah from scratch)
buildah add --quiet "$base" "$cache/base.tar" /
buildah config --env PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin "$base"
buildah commit --quiet --rm --format docker "$base" localhost/base >/dev/null

echo "== Building the image"
options=(--build-arg BASE=localhost/base --build-arg "VARIANT=${VARIANT:-cpu}")
for name in TORCH_INDEX_URL PIP_INDEX_URL PIP_FIND_LINKS PIP_CERT; do
    value=${!name:-}
    if [ -e "$value" ]; then
        options+=(--volume "$(realpath "$value"):/run/$name:ro" --build-arg "$name=/run/$name")
    elif [ -n "$value" ]; then
        options+=(--build-arg "$name=$value")
    fi
done
# The docker format, because OCI images have no health check.
buildah bud --isolation chroot --format docker --pull-never "${options[@]}" --tag localhost/swarm-node .

echo "== Checking the image"
setting() { buildah inspect --type image --format "{{.Docker.Config.$1}}" localhost/swarm-node; }
[ "$(setting Entrypoint)" = "[swarm-node]" ] || fail "the entry point is $(setting Entrypoint)"
[ "$(setting Healthcheck.Test)" = "[CMD swarm-node health]" ] || fail "the health check is $(setting Healthcheck.Test)"
peer=$(buildah from --pull-never localhost/swarm-node)
inside "$peer" -- sh -ec '[ "$(id -u)" != 0 ] && [ -w "$SWARM_NODE_DIR" ]' || fail "expected a plain user who owns /data"
inside "$peer" -- python -c 'import hivemind, swarm_node, torch; print("torch", torch.__version__)'
[ "${1:-}" != --build-only ] || exit 0

echo "== Training in the image"
install -d -m 777 "$work/shared"
seed=$(buildah from --pull-never localhost/swarm-node)
inside --volume "$work/shared:/shared" "$seed" -- sh -ec '
    # The run must outlast the test, and a warm-up in proportion would leave the loss where it began.
    timeout 600 swarm-node seed --listen /ip4/127.0.0.1/tcp/0 \
        --set training.total_tokens=100000000 --set training.warmup_fraction=0 &
    while kill -0 $! && [ ! -e /shared/stop ]; do
        if [ -s join.txt ] && [ ! -e /shared/join.txt ]; then cp join.txt /shared/part && mv /shared/part /shared/join.txt; fi
        sleep 1
    done
    kill $! && wait $!' </dev/null &
seed_job=$!

inside --volume "$work/shared:/shared:ro" "$peer" -- python - <<'PYTHON' || fail "the peer failed"
import json, pathlib, subprocess, sys, time

def healthy():
    return subprocess.run(["swarm-node", "health"], capture_output=True, timeout=20).returncode == 0

def latest():
    stats = pathlib.Path("stats.jsonl")
    lines = stats.read_text().split("\n")[:-1] if stats.exists() else []
    return json.loads(lines[-1]) if lines else {"round": 0}

assert not healthy(), "healthy with no node running"
peer = subprocess.Popen(["swarm-node", "--join", "/shared/join.txt", "--listen", "/ip4/127.0.0.1/tcp/0", "--threads", "1"])
try:
    deadline = time.monotonic() + 400
    while (latest()["round"] or 0) < 2:
        if peer.poll() is not None or time.monotonic() > deadline:
            sys.exit("the peer did not train two rounds")
        time.sleep(1)
    assert healthy(), "not healthy while training"
    peer.terminate()
    assert peer.wait(timeout=10) == 0, f"exit status {peer.returncode} after SIGTERM"
finally:
    peer.kill()
last = latest()
assert last["tokens"] > 0 and last["loss"] < 4, last  # an untrained byte model is at 5.5
print(f"trained {last['tokens']} tokens to a loss of {last['loss']:.2f}")
PYTHON
echo "== Passed"
