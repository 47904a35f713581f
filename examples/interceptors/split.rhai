// Makes an event of each item, in place of the whole.
let event = parse_json(body);
for item in event.items ?? [] {
    emit(to_json(item + #{uid: event.uid}), headers + #{table: "items"});
}
drop();
