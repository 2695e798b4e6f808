# What test-dask, test-ray and test-spark share. It is sourced, with `engine` set to the name of the wheel's extra, and
# `newest` and `oldest` to the packages that those two environments need. OLDEST=1 chooses the second.
# Set PYTHON to the interpreter of an environment that has the wheel and the engine, and nothing is installed.
cd "$(dirname "$0")/.."

if [ -z "${PYTHON:-}" ]; then
    packages=("${newest[@]}")
    if [ -n "${OLDEST:-}" ]; then
        # The oldest LightGBM too, with the libraries of its day.
        packages=("${oldest[@]}" 'lightgbm==4.2.0' 'numpy<2' 'pandas<2.2' 'pyarrow<18' 'scikit-learn<1.6' setuptools)
    fi
    work=${CARGO_TARGET_DIR:-$PWD/target}/$engine
    python3 -m venv --clear "$work"
    PYTHON=$work/bin/python
    "$PYTHON" -m pip install --quiet --disable-pip-version-check ".[$engine,lightgbm]" "${packages[@]}" \
        pytest pytest-timeout scikit-learn --config-settings "maturin.build-args=--profile dev"
fi

# An engine listens on every interface, and looks for its address and its cloud. So it gets a network with only
# loopback, and its own process ids, so that none of its processes outlives the tests.
run_tests() {
    unshare --map-root-user --net --uts --pid --fork --kill-child --mount-proc \
        sh -c 'ip link set lo up && hostname localhost && "$@"' sh "$PYTHON" -m pytest "$@"
}
