// Drops what a monitor has sent, and keeps events without a user for a person to look at.
let event = parse_json(body);
if event.meta?.kind == "ping" {
    drop();
} else if event.uid == () {
    reject("it has no uid");
}
