#!/bin/sh
# Stands in for `cc` or `c++`, by the name of a link to it. It compiles a program for aarch64, and leaves at the place
# that `-o` names a script which runs that under qemu-user. QEMU_CPU chooses the processor.
set -eu
case $(basename "$0") in
    cc) compiler=aarch64-linux-gnu-gcc ;;
    *) compiler=aarch64-linux-gnu-g++ ;;
esac
"$compiler" "$@"
while [ "$1" != -o ]; do shift; done
program=$(realpath "$2")
libraries=$(realpath "$(dirname "$("$compiler" -print-file-name=libc.so.6)")/..")
mv "$program" "$program.aarch64"
printf '#!/bin/sh\nexec qemu-aarch64 -L "%s" "%s" "$@"\n' "$libraries" "$program.aarch64" > "$program"
chmod +x "$program"
