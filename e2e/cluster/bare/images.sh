# shellcheck shell=bash disable=SC2153
# The Docker-free cluster's images. Ours come from the project's Dockerfile, on bases that are made
# from this machine's Python (see base.Dockerfile). Builds have no network.
IMAGES=$RLJOB_CACHE/images

# The folder that holds torch, vLLM and the rest. Every container has it at /opt/libraries.
libraries() { realpath "$ROOT"/.venv/libraries/lib/python3*/site-packages; }

# buildah, with its storage in the cache and its mounts kept from the machine.
builder() {
  # shellcheck disable=SC2016
  BUILDAH_ISOLATION=chroot unshare --mount --net sh -c '
    mount -t tmpfs tmpfs /var/lib && mount -t tmpfs tmpfs /run && exec buildah "$@"
  ' sh --root "$IMAGES/storage" --runroot /run/buildah --storage-driver overlay "$@"
}

# copy_with_libraries ROOT FILE...: each file and the shared libraries it needs, at their own paths.
copy_with_libraries() {
  { printf '%s\n' "${@:2}"; ldd "${@:2}" | grep -oP '(=> |^\s)\K/\S+'; } |
    xargs -d '\n' realpath -s | sort -u | xargs -d '\n' cp -L --parents -t "$1"
}

# A root file system with this machine's Python, pip, and the few programs that pods run.
make_root() {
  local python=$1 root=$2 stdlib program site
  stdlib=$("$python" -c 'import os; print(os.path.dirname(os.__file__))')
  mkdir -p "$root"/{bin,etc,tmp,opt/libraries}
  tar -C / -ch --exclude={test,idlelib,tkinter,'_tkinter*','config-*','*.opt-?.pyc'} \
    --exclude={site,dist}-packages "${stdlib#/}" | tar -C "$root" -x
  local files=("$python" "$stdlib"/lib-dynload/*.so)
  # What binary wheels may expect of any system.
  mapfile -t -O ${#files[@]} files < <(/sbin/ldconfig -p |
    grep -P '^\slib(stdc\+\+|gomp|gcc_s|z|m|dl|rt|util|pthread|resolv)\.so\.\d+ .*x86-64' |
    grep -oP '=> \K.*')
  local programs=(bash cat env ls lscpu sh sleep tar uname) # Ray starts its processes with bash
  for program in "${programs[@]}"; do files+=("$(type -P "$program")"); done
  copy_with_libraries "$root" "${files[@]}"
  for program in "${files[@]: -${#programs[@]}}"; do
    [[ $program == /bin/* ]] || ln -s "$program" "$root/bin/"
  done
  chroot "$root" "$python" -m venv --without-pip /opt/venv
  site=$(echo "$root"/opt/venv/lib/python3*/site-packages)
  cp -a "$(libraries)"/pip{,-*.dist-info} "$site"
  ln -s "${site#"$root"}" "$root/opt/venv/site-packages"
  printf '[global]\nno-index = true\nfind-links = /wheels\n' >"$root/etc/pip.conf"
  echo 'root:x:0:0::/tmp:/bin/sh' >"$root/etc/passwd"
  chmod -R a+rX "$root"
  chmod 1777 "$root/tmp"
}

build_bases() {
  local context=$IMAGES/context target
  rm -rf "$context"
  log "making base images from this machine's Python"
  make_root "$(realpath "$ROOT/.venv/bin/python")" "$context/root"
  cp -L "$(command -v catatonit)" "$context/pause"
  cp -r "$ROOT/hack/vllm_cpu" "$context/"
  printf '#!/bin/sh\nexec python -m vllm_cpu "$@"\n' >"$context/vllm"
  for target in pause python libraries vllm; do
    quietly builder build --layers --pull-never --target $target -t "localhost/$target:local" \
      -f "$HERE/bare/base.Dockerfile" "$context"
  done
  rm -rf "$context"
}

download_wheels() {
  log "downloading the operator image's wheels"
  "$ROOT/.venv/bin/python" "$ROOT/hack/requirements.py" operator patches |
    quietly "$ROOT/.venv/bin/pip" wheel -w "$IMAGES/wheels" -c "$ROOT/constraints.txt" \
      -r /dev/stdin hatchling
}

# send NAME [TAG]: loads the image into every node, and prints its reference. The default tag
# follows the content, so that a changed image is a changed pod template.
send() {
  local id image archive=$STATE/image.tar i imports=()
  id=$(builder inspect --type image --format '{{.FromImageID}}' "localhost/$1:local")
  image=localhost/$1:${2:-${id:0:12}}
  rm -f "$archive"
  quietly builder push "$id" "docker-archive:$archive:$image"
  for i in $(seq "$NODES"); do
    quietly in_node "node$i" ctr -n k8s.io images import - <"$archive" &
    imports+=($!)
  done
  for i in "${imports[@]}"; do wait "$i"; done
  rm "$archive"
  echo "$image"
}

build_images() {
  local target
  lock images
  mkdir -p "$IMAGES"
  step "$IMAGES/bases.stamp" build_bases "$(libraries)" \
    "$(cat "$HERE"/bare/{images.sh,base.Dockerfile} "$ROOT"/hack/vllm_cpu/*.py)"
  step "$IMAGES/wheels.stamp" download_wheels "$(libraries)" \
    "$(cat "$ROOT"/{constraints.txt,pyproject.toml})"
  for target in wheel operator trainer; do # naming the first keeps it from being pruned
    quietly builder build --layers --pull-never --target $target -t "localhost/rljob-$target:local" \
      --build-arg BASE=localhost/python:local --build-arg TRAINER_BASE=localhost/libraries:local \
      -v "$IMAGES/wheels:/wheels:ro" -v "$(libraries):/opt/libraries:ro" "$ROOT"
  done
  builder rm --all >/dev/null # what a failed build left
  builder rmi --prune >/dev/null
}

load_images() {
  local operator trainer vllm
  build_images
  send pause local >/dev/null
  send python local >/dev/null
  operator=$(send rljob-operator)
  trainer=$(send rljob-trainer)
  vllm=$(send vllm)
  image_values "$operator" "$trainer" "$vllm"
}
