#!/bin/sh
# Runs a command with the project's tokenpace.toml or, when there is none, with the stand-in's settings.
set -eu
if [ ! -e tokenpace.toml ]; then
    echo "No tokenpace.toml beside docker-compose.yml, so calls go to the stand-in, which needs --profile standin." \
        "To call Gemini, write one with \`tokenpace init\`." >&2
    TOKENPACE_CONFIG="$(dirname "$0")/standin.toml"
    export TOKENPACE_CONFIG GEMINI_API_KEY=standin-dummy-key NO_GCE_CHECK=true
    unset GOOGLE_API_KEY
fi
exec "$@"
