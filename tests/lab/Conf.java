import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.fs.FileSystem;
import org.apache.hadoop.fs.permission.FsPermission;
import org.apache.hadoop.hdfs.HdfsConfiguration;
import org.apache.hadoop.hdfs.client.impl.DfsClientConf;

/** Prints what a client takes from the XML on its class path. */
public class Conf {
  public static void main(String[] args) {
    Configuration conf = new HdfsConfiguration();
    DfsClientConf client = new DfsClientConf(conf);
    System.out.printf("%s %d %d %03o %s", FileSystem.getDefaultUri(conf), client.getDefaultReplication(),
        client.getDefaultBlockSize(), FsPermission.getUMask(conf).toShort(),
        conf.getTrimmed("hadoop.security.key.provider.path"));
  }
}
