// Hides the user and the last part of the address, and adds the day.
let event = parse_json(body);
event.uid = sha256(`${event.uid}`).sub_string(0, 12);
event.ip = event.ip.replace_all(`\.\d+$`, ".0");
event.day = parse_time(event.at).format_time("yyyy-MM-dd", "UTC");
body = to_json(event);
