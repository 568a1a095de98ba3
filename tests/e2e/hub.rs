//! Downloads, from a stand-in for the hub on loopback.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};

use crate::lab::{Lab, Output};

const TOKENIZER: &str = r#"{"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "Whitespace"},
    "model": {"type": "WordLevel", "unk_token": "?", "vocab": {"?": 0, "alpha": 1, "beta": 2}}}"#;

/// Serves by the model's name, and returns its address and the requests so far.
fn serve() -> (String, Arc<Mutex<Vec<String>>>) {
    let (listener, requests) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(Mutex::new(Vec::new())));
    let served = (format!("http://{}", listener.local_addr().unwrap()), requests.clone());
    std::thread::spawn(move || {
        let mut stalled = Vec::new();
        for mut stream in listener.incoming().flatten() {
            let lines =
                BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
            let request = Vec::from_iter(lines).join("\n");
            let name = request.split('/').nth(2).unwrap().to_owned();
            requests.lock().unwrap().push(request);
            let (status, body) = match &*name {
                "good" => ("200 OK", TOKENIZER),
                "cut" | "stalls" => ("200 OK", &TOKENIZER[..20]),
                "broken" => ("500 Oh", TOKENIZER),
                _ => ("404 No", TOKENIZER),
            };
            _ = write!(stream, "HTTP/1.1 {status}\r\nContent-Length: {}\r\n\r\n{body}", TOKENIZER.len());
            stalled.extend((name == "stalls").then_some(stream));
        }
    });
    served
}

#[test]
fn a_file_is_fetched_once_and_a_download_that_fails_leaves_nothing() {
    let (lab, (address, requests)) = (Lab::new(), serve());
    lab.write_gpt_config();
    let online = |arguments: &str| {
        let mut command = lab.command(arguments);
        command.env_remove("SCONCE_OFFLINE").envs([
            ("HF_ENDPOINT", &*address),
            ("HF_TOKEN", "secret"),
            ("HF_HUB_DOWNLOAD_TIMEOUT", "2"),
        ]);
        Output::of(command)
    };
    lab.write("hub.toml", lab.read("gpt.toml").replace("context", "tokenizer = 'me/good@v2', context"));
    lab.run("check hub.toml").fails(2, &["me/good", "sconce fetch"]);
    online("fetch hub.toml trainer.max_epoch=1").fails(2, &["max_epoch"]);
    online("fetch hub.toml").succeeds();
    assert_eq!(lab.run("check hub.toml --json").json()["data"]["vocabulary"], 3);
    online("check hub.toml").succeeds();
    crate::lab::assert_has(
        &requests.lock().unwrap().concat(),
        &["GET /me/good/resolve/v2/tokenizer.json", "Bearer secret"],
    );
    assert_eq!(requests.lock().unwrap().len(), 1);

    for (name, code, word) in [
        ("absent", 2, "no folder `me/absent`"),
        ("broken", 1, "500"),
        ("cut", 1, "cannot download"),
        ("stalls", 1, "nothing came"),
    ] {
        online(&format!("check hub.toml data.tokenizer=me/{name}")).fails(code, &[word]);
        assert_eq!(lab.list(&format!("home/hub/me--{name}/main")), [".lock"]);
    }
    online("check hub.toml data.tokenizer=a/../../b").fails(2, &["neither a folder nor a name"]);
}

#[test]
fn what_hugging_faces_own_tools_have_cached_is_used() {
    let lab = Lab::new();
    lab.write_gpt_config();
    lab.write("hf/hub/models--me--good/refs/main", "abc");
    lab.write("hf/hub/models--me--good/snapshots/abc/tokenizer.json", TOKENIZER);
    let mut command = lab.command("check gpt.toml --json data.tokenizer=me/good");
    command.env("HF_HOME", lab.path("hf"));
    assert_eq!(Output::of(command).json()["data"]["vocabulary"], 3);
}
