import java.nio.charset.StandardCharsets;
import java.nio.file.*;
import java.util.*;
import java.util.regex.*;

/** Each line has a pattern, a replacement and a text, in Base64. Prints the result, or "!" for a refused pattern. */
public class Replace {
  public static void main(String[] args) throws Exception {
    StringBuilder out = new StringBuilder();
    for (String line : Files.readAllLines(Path.of(args[0]))) {
      String[] parts = Arrays.stream(line.split(",", -1))
          .map(part -> new String(Base64.getDecoder().decode(part), StandardCharsets.UTF_8))
          .toArray(String[]::new);
      try {
        String result = Pattern.compile(parts[0]).matcher(parts[2]).replaceAll(parts[1]);
        out.append(Base64.getEncoder().encodeToString(result.getBytes(StandardCharsets.UTF_8)));
      } catch (RuntimeException refused) {
        out.append('!');
      }
      out.append('\n');
    }
    System.out.print(out);
  }
}
