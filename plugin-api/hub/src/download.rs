//! One download, which is whole or absent, and never waits for ever.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::Path;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use sconce_plugin::{Error, Result};
use ureq::tls::{RootCerts, TlsConfig};

const PIECE: u64 = 1 << 18;

/// False if the server has no such file, or will not say. The token does not follow a redirect.
pub fn download(address: &str, token: Option<String>, to: &Path) -> Result<bool> {
    let seconds = crate::setting("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|text| text.parse::<u32>().ok());
    let patience = Duration::from_secs(seconds.unwrap_or(30).into());
    let failed = |why: &dyn std::fmt::Display| {
        Error::failure(format!("cannot download {address}: {why}"))
            .with_help("try again, or name a folder that holds the files; HF_HUB_DOWNLOAD_TIMEOUT allows more seconds of silence")
    };
    // The other provider adds post-quantum key exchange, and minutes of C to every first build.
    #[allow(deprecated)]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier);
    let tls = tls.unversioned_rustls_crypto_provider(provider).build();
    let config = ureq::Agent::config_builder()
        .tls_config(tls)
        .timeout_resolve(Some(patience))
        .timeout_connect(Some(patience));
    let mut request = config.build().new_agent().get(address);
    if let Some(token) = token {
        request = request.header("Authorization", format!("Bearer {token}"));
    }

    // The client can limit only a whole transfer's time, so a thread reads and this one minds the silences.
    let (sender, pieces) = mpsc::sync_channel(4);
    thread::spawn(move || {
        let read = || {
            let mut body = request.call()?.into_body().into_reader();
            loop {
                let mut piece = Vec::new();
                let len = body.by_ref().take(PIECE).read_to_end(&mut piece)?;
                if sender.send(Ok(piece)).is_err() || len == 0 {
                    return Ok::<_, ureq::Error>(());
                }
            }
        };
        read().unwrap_or_else(|error| _ = sender.send(Err(error)));
    });

    let partial = to.with_file_name(".partial");
    let receive = || {
        let writing = |cause: io::Error| Error::writing(&partial, cause);
        let (mut file, mut has_begun) = (File::create(&partial).map_err(writing)?, false);
        loop {
            match pieces
                .recv_timeout(patience)
                .map_err(|_| failed(&format_args!("nothing came for {patience:?}")))?
            {
                Err(ureq::Error::StatusCode(401 | 403 | 404)) => return Ok(false),
                Err(why) => return Err(failed(&why)),
                Ok(piece) if piece.is_empty() => break,
                Ok(piece) => file.write_all(&piece).map_err(writing)?,
            }
            if !std::mem::replace(&mut has_begun, true) {
                _ = writeln!(io::stderr(), "Downloading {address}");
            }
        }
        file.sync_data().and_then(|()| fs::rename(&partial, to)).map(|()| true).map_err(writing)
    };
    let received = receive();
    _ = fs::remove_file(&partial);
    received
}
