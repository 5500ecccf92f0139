//! Who is let in, the limits, clients that leave or stall, and the ways that a server ends.

use crate::*;
use std::sync::{Arc, Mutex};
use tensorite::DeviceKind;
use tensorite_faulty::{FaultyBackend, FaultyDevice};

/// While the gate is locked, the engine cannot finish a step.
fn gated(places: usize) -> (Running, Arc<Mutex<()>>) {
    let (mut setup, gate) = (Setup::default(), Arc::new(Mutex::new(())));
    let own = Arc::clone(&gate);
    setup.hooks.watch = Some(Box::new(move |_, _| drop(own.lock())));
    setup.options.places = places;
    (setup.start(), gate)
}

#[test]
fn a_foreign_host_or_origin_is_refused() {
    let server = Setup::default().start();
    for host in ["site.example", "localhost.site.example", "192.0.2.1:80", ""] {
        server.ask("GET /health", &format!("Host: {host}")).refuses(403, "--allow-host");
    }
    for origin in ["http://site.example", "http://localhost:3000", "null"] {
        for line in ["POST /v1/completions", "OPTIONS /v1/completions"] {
            server.ask(line, &format!("Host: localhost:80\r\nOrigin: {origin}")).refuses(403, "--allow-origin");
        }
    }
    for host in ["localhost:80", "127.0.0.1:80", "[::1]:80"] {
        assert_eq!(server.ask("GET /health", &format!("Host: {host}\r\nOrigin: http://{host}")).json()["status"], "ok");
    }
}

#[test]
fn a_key_guards_the_model_and_a_listed_site_may_call() {
    let (mut setup, origins) = (Setup::default(), ["http://app.example/".into()]);
    let access = Access::new(Ipv4Addr::LOCALHOST.into(), Some("sesame".into()), vec!["box".into()], &origins);
    setup.options.access = access.unwrap();
    let server = setup.start();
    for line in ["GET /v1/models", "GET /metrics", "POST /v1/messages"] {
        for key in ["X: y", "Authorization: Bearer sesam", "Authorization: sesame", "x-api-key: sesame1"] {
            server.ask(line, &format!("Host: box\r\n{key}")).refuses(401, "API key");
        }
    }
    for key in ["Authorization: bearer sesame", "x-api-key: sesame"] {
        assert_eq!(server.ask("GET /v1/models", &format!("Host: box\r\n{key}")).json()["data"][0]["id"], "tiny");
    }
    server.ask("GET /health", "Host: box").json();
    let asked = server.ask("OPTIONS /v1/messages", "Host: box\r\nOrigin: http://app.example");
    assert!(asked.status == 200 && asked.head.contains("allow-origin: http://app.example"), "{}", asked.head);
}

#[test]
fn a_bad_body_or_path_gets_a_clear_error() {
    let server = Setup::default().start();
    let send = |body: &str, length: usize| {
        finish(
            server
                .connect(&format!("POST {CHAT} HTTP/1.0\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n{body}")),
        )
    };
    for body in ["", "[]", "{\"a\":", &format!("{{\"a\":{}", "[".repeat(500))] {
        send(body, body.len()).refuses(400, "no JSON object");
    }
    let saved = format!("\u{FEFF}{}\r\n", hello(json!({})));
    send(&saved, saved.len()).json();
    send("", (16 << 20) + 1).refuses(413, "16 MiB");
    let head = server.connect(&format!("GET / HTTP/1.0\r\nX: {}", "a".repeat((64 << 10) - 19)));
    assert_eq!(finish(head).status, 431);
    server.ask("GET /chat", "Host: localhost").refuses(404, "/chat");
    server.ask("GET /v1/messages", "Host: localhost").refuses(405, "GET");
}

#[test]
fn a_client_that_stalls_is_dropped() {
    let mut setup = Setup::default();
    setup.options.timeout = Duration::from_millis(500);
    let server = setup.start();
    let mut in_head = server.connect("POST /v1/mess");
    let in_body = server.connect("POST /v1/messages HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{");
    finish(in_body).refuses(408, "the body took more than");
    assert_eq!(in_head.read(&mut [0]).unwrap(), 0);
}

#[test]
fn a_full_queue_answers_429_and_then_serves_again() {
    let (server, gate) = gated(3);
    let closed = gate.lock();
    let admitted = [(); 3].map(|()| server.begin(CHAT, &hello(json!({}))));
    wait_until(|| server.metric("requests_admitted") == 3.0);
    let refused = server.post(MESSAGES, &hello(json!({})));
    refused.refuses(429, "the queue of 3 requests is full");
    assert!(refused.head.contains("retry-after: 1"));
    drop(closed);
    admitted.into_iter().for_each(|stream| drop(finish(stream).json()));
    server.post(MESSAGES, &hello(json!({}))).json();
}

#[test]
fn the_work_stops_for_a_client_that_leaves_while_queued_or_during_its_prompt() {
    let (server, gate) = gated(8);
    let closed = gate.lock();
    let body = |stream| json!({"prompt": vec![120; 4000], "max_tokens": 4000, "stream": stream});
    let clients = [false, true, false, true].map(|stream| server.begin(COMPLETIONS, &body(stream)));
    wait_until(|| server.metric("requests_admitted") == 4.0);
    drop(clients);
    wait_until(|| server.metric("requests_admitted") == 0.0);
    drop(closed);
    server.post(CHAT, &hello(json!({}))).json();
    assert!(server.engine.stats().computed_tokens < 200, "{:?}", server.engine);
    assert_eq!(server.metric("requests_abandoned_total"), 4.0);
}

#[test]
fn the_work_stops_for_a_client_that_leaves_during_a_whole_reply() {
    let (mut setup, (allow, allowed)) = (Setup::default(), std::sync::mpsc::channel());
    // So many steps may end, until the sender is dropped.
    (0..10).for_each(|_| allow.send(()).unwrap());
    setup.hooks.watch = Some(Box::new(move |_, _| _ = allowed.recv()));
    let server = setup.start();
    let client = server.begin(COMPLETIONS, &json!({"prompt": "x", "max_tokens": 4000}));
    wait_until(|| server.engine.stats().steps >= 5);
    drop(client);
    wait_until(|| server.metric("requests_admitted") == 0.0);
    drop(allow);
    wait_until(|| server.engine.stats().running == 0);
    assert!(server.engine.stats().steps < 15, "{:?}", server.engine);
}

#[test]
fn a_stop_finishes_what_has_begun_and_takes_no_more() {
    let (server, gate) = gated(8);
    let closed = gate.lock();
    let (_idle, client) = (server.connect(""), server.begin(CHAT, &hello(json!({}))));
    wait_until(|| server.metric("requests_admitted") == 1.0);
    server.stop.send(()).unwrap();
    wait_until(|| TcpStream::connect(server.address).is_err());
    drop(closed);
    assert_eq!(finish(client).json()["choices"][0]["message"]["content"], fixture::REPLY);
    assert!(server.thread.join().unwrap());
}

#[test]
fn a_lost_device_gives_errors_and_fails_the_health_check() {
    for (path, last) in [(CHAT, "/error/message"), (MESSAGES, "/error/message"), (RESPONSES, "/response/error/message")]
    {
        let (gpu, mut registry) = (FaultyDevice::new("gpu", DeviceKind::Gpu, 1 << 28), Registry::empty());
        registry.register(FaultyBackend(vec![gpu.clone()]));
        let server = Setup { device: registry.best().unwrap(), ..Setup::default() }.start();
        server.post(path, &hello(json!({}))).json();
        gpu.lose_after(0);
        let events = server.post(path, &hello(json!({"stream": true}))).events();
        assert!(joined(&events[events.len() - 1..], last).contains("the device is lost"), "{events:?}");
        server.post(path, &hello(json!({}))).refuses(503, "the device is lost");
        server.ask("GET /health", "Host: localhost").refuses(503, "the device is lost");
    }
}

#[test]
fn a_damaged_model_is_the_server_s_fault() {
    Setup { is_damaged: true, ..Setup::default() }.start().post(CHAT, &hello(json!({}))).refuses(500, "not finite");
}
