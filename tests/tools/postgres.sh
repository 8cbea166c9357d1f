#!/bin/sh
# A Postgres server for tests and benchmarks, on a free loopback port, with a password and TLS.
#
#     postgres.sh make DIR [SETTING]...   makes and starts one in an empty folder, and prints its URL
#     postgres.sh start DIR
#     postgres.sh stop DIR                as a crash would
#     postgres.sh pool DIR                runs PgBouncer in front of it, after printing that URL
set -eu
command=$1 dir=$2
shift 2
PATH=$PATH:$(find /usr/lib/postgresql -maxdepth 2 -name bin | sort -V | tail -1):/usr/sbin
# Neither program runs as root.
as_owner=$([ "$(id -u)" != 0 ] || echo setpriv --reuid postgres --regid postgres --clear-groups)
password=pg-test-secret
cd "$dir"

free_port() {
  python3 -c 'import socket; s = socket.socket(); s.bind(("127.0.0.1", 0)); print(s.getsockname()[1])'
}

start() {
  $as_owner pg_ctl --silent --wait --pgdata data --log log start >/dev/null </dev/null
}

case $command in
make)
  free_port >port
  echo $password >password
  openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out cert.pem \
    -subj /CN=localhost -addext subjectAltName=DNS:localhost -addext basicConstraints=CA:FALSE 2>/dev/null
  [ -z "$as_owner" ] || chown -R postgres .
  $as_owner initdb --no-sync --username dsh --pwfile password --auth scram-sha-256 --encoding UTF8 --locale C data >/dev/null
  printf '%s\n' "port = $(cat port)" "listen_addresses = '127.0.0.1'" "unix_socket_directories = ''" \
    "ssl = on" "ssl_cert_file = '../cert.pem'" "ssl_key_file = '../key.pem'" "$@" >>data/postgresql.conf
  start
  echo "postgres://dsh:$password@127.0.0.1:$(cat port)/postgres"
  ;;
start) start ;;
stop) $as_owner pg_ctl --silent --wait --pgdata data --mode immediate stop ;;
pool)
  port=$(free_port)
  echo "\"dsh\" \"$password\"" >users
  printf '%s\n' '[databases]' "* = host=127.0.0.1 port=$(cat port)" '[pgbouncer]' 'listen_addr = 127.0.0.1' \
    "listen_port = $port" 'unix_socket_dir =' 'auth_type = scram-sha-256' 'auth_file = users' \
    'pool_mode = transaction' 'default_pool_size = 6' >pgbouncer.ini
  echo "postgres://dsh:$password@127.0.0.1:$port/postgres"
  exec $as_owner pgbouncer --quiet pgbouncer.ini
  ;;
esac
