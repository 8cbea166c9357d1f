//! With `DSH_TEST_DATABASE` set to a server's URL, each store that a test makes is a new schema there.

use std::process::Command;

/// What `psql` prints.
pub fn sql(url: &str, statement: &str) -> String {
    let output = Command::new("psql")
        .args(["-XAtq", "-v", "ON_ERROR_STOP=1", "-d", url, "-c", statement])
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim().to_owned()
}

pub fn new_schema() -> Option<String> {
    let (server, name) = (std::env::var("DSH_TEST_DATABASE").ok()?, uuid::Uuid::new_v4().simple());
    sql(&server, &format!("CREATE SCHEMA t{name}"));
    Some(format!("{server}?options=-csearch_path%3Dt{name}"))
}

/// The files of the schema's tables and indexes, free space and all.
pub fn file_bytes(url: &str) -> Vec<u8> {
    sql(url, "CHECKPOINT");
    let own = "FROM pg_class WHERE relnamespace = current_schema()::regnamespace";
    let files =
        format!("FROM pg_class WHERE oid IN (SELECT oid {own} UNION SELECT reltoastrelid {own})");
    sql(
        url,
        &format!("SELECT encode(pg_read_binary_file(pg_relation_filepath(oid)), 'hex') {files}"),
    )
    .replace('\n', "")
    .as_bytes()
    .chunks(2)
    .map(|pair| u8::from_str_radix(str::from_utf8(pair).unwrap(), 16).unwrap())
    .collect()
}
