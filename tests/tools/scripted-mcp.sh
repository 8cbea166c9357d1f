#!/bin/sh
# An MCP server with one tool, `run`, whose call runs the shell command in $ON_CALL. That may set
# $text, the result. With $AFTER_LIST set, that command runs once the tools have been listed,
# and $ON_START before anything else.
eval "$ON_START"
answer() { printf '{"jsonrpc":"2.0","id":%s,"result":%s}\n' "$id" "$1"; }
while read -r line; do
  id=${line#*'"id":'}
  id=${id%%[,\}]*}
  case $line in
    *'"initialize"'*)
      answer '{"protocolVersion":"2025-06-18","capabilities":{"tools":{}},"serverInfo":{"name":"scripted","version":"1"}}' ;;
    *'"tools/list"'*)
      answer '{"tools":[{"name":"run","inputSchema":{"type":"object"}}]}'
      eval "${AFTER_LIST:-}" ;;
    *'"tools/call"'*)
      text=ran
      eval "${ON_CALL:-}"
      answer '{"content":[{"type":"text","text":"'"$text"'"}]}' ;;
  esac
done
