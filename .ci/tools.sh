# Sourced from the repository's root. Installs the pinned development tools into the user's cache,
# unless they are there, and puts them on PATH. Sets `cache` and `site_packages` for the caller.

cache=${XDG_CACHE_HOME:-$HOME/.cache}/lockstream-ci
venv=$cache/venv
bindgen_version=0.73.2

# The copy of the requirements is made last, so an interrupted installation starts again.
# Arguments after the folder and the requirements go to pip.
install_venv() {
    if ! cmp -s "$2" "$1/requirements.txt"; then
        python3 -m venv --clear "$1"
        "$1/bin/pip" install --quiet --disable-pip-version-check --no-compile -r "$2" "${@:3}"
        cp "$2" "$1/requirements.txt"
    fi
}
install_venv "$venv" .ci/requirements.txt

# A debug build takes a fraction of the time, and bindgen has one small header to read.
if [[ $("$cache/bin/bindgen" --version 2>/dev/null) != "bindgen $bindgen_version" ]]; then
    cargo install --locked --debug --force --root "$cache" "bindgen-cli@$bindgen_version"
fi

export PATH=$venv/bin:$cache/bin:$PATH
site_packages=$(python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
export LIBCLANG_PATH=$site_packages/clang/native
